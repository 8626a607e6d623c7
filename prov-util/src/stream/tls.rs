//! TLS 1.3 without certificates.
//!
//! A server shows a key that it has just made, and a client accepts any. What makes the connection
//! trustworthy is that both then prove the admission secret over [`Tls::binding`], which differs on
//! the two sides of anyone in the middle.

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::net::Ipv4Addr;
use std::sync::Arc;

use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::ring::{self, cipher_suite};
use rustls::crypto::{CryptoProvider, WebPkiSupportedAlgorithms};
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName, UnixTime};
use rustls::server::AlwaysResolvesServerRawPublicKeys;
use rustls::sign::CertifiedKey;
use rustls::{ClientConfig, Connection, DigitallySignedStruct, ServerConfig, SignatureScheme};
use weft_os::Fd;

/// What comes before the seed in an Ed25519 private key (RFC 8410).
const KEY_PREFIX: &[u8] = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";

/// The most bytes that are encrypted for one system call, or read by one. They stay in the cache.
const BATCH: usize = 256 << 10;
const SMALLEST_INBOX: usize = 2 << 10;

/// The most plain bytes in a record.
pub const RECORD: usize = 16 << 10;

/// An endpoint's terms, for either role.
pub struct Terms {
    client: Arc<ClientConfig>,
    server: Arc<ServerConfig>,
}

impl Terms {
    #[inline(never)]
    pub fn new() -> io::Result<Self> {
        let seed: [u8; 32] = weft_os::random()?;
        Self::with_key([KEY_PREFIX, &seed].concat().into()).map_err(io::Error::other)
    }

    #[allow(deprecated, reason = "ring builds with a C compiler alone")]
    fn with_key(key: PrivatePkcs8KeyDer) -> Result<Self, rustls::Error> {
        let provider = Arc::new(CryptoProvider {
            cipher_suites: vec![cipher_suite::TLS13_AES_128_GCM_SHA256],
            kx_groups: vec![ring::kx_group::X25519],
            ..ring::default_provider()
        });
        let key = ring::sign::any_eddsa_type(&key)?;
        let public = key.public_key().ok_or(rustls::Error::NoCertificatesPresented)?.to_vec();
        let key = Arc::new(CertifiedKey::new(vec![public.into()], key));

        let mut server = ServerConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_no_client_auth()
            .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(key)));
        server.send_tls13_tickets = 0;
        let verifier = Arc::new(AnyKey(provider.signature_verification_algorithms));
        let mut client = ClientConfig::builder_with_provider(provider)
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .dangerous()
            .with_custom_certificate_verifier(verifier)
            .with_no_client_auth();
        client.resumption = rustls::client::Resumption::disabled();
        Ok(Self { client: client.into(), server: server.into() })
    }

    #[inline(never)]
    pub fn connect(&self) -> Result<Box<Tls>, rustls::Error> {
        let name = ServerName::from(std::net::IpAddr::from(Ipv4Addr::UNSPECIFIED));
        Ok(Tls::new(rustls::ClientConnection::new(self.client.clone(), name)?.into()))
    }

    #[inline(never)]
    pub fn accept(&self) -> Result<Box<Tls>, rustls::Error> {
        Ok(Tls::new(rustls::ServerConnection::new(self.server.clone())?.into()))
    }
}

#[derive(Debug)]
struct AnyKey(WebPkiSupportedAlgorithms);

impl ServerCertVerifier for AnyKey {
    fn verify_server_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Err(rustls::PeerIncompatible::Tls12NotOffered.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        key: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        let key = key.as_ref().into();
        rustls::crypto::verify_tls13_signature_with_raw_key(message, &key, signature, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        vec![SignatureScheme::ED25519]
    }

    fn requires_raw_public_keys(&self) -> bool {
        true
    }
}

/// One connection. Its calls answer as the system calls do.
pub struct Tls {
    connection: Connection,
    /// Records, of which the socket has taken `sent`. rustls would allocate each one of a batch, and
    /// freeing them all at once has the allocator give their pages back.
    outbox: Vec<u8>,
    sent: usize,
    /// What the socket has given. The part `unread` has not been decrypted.
    inbox: Vec<u8>,
    unread: std::ops::Range<usize>,
    /// How reading has ended, which the socket says only once.
    end: Option<Result<(), Errno>>,
    /// Whether the last read may have left bytes here, which no descriptor announces.
    pub has_unread: bool,
}

impl Tls {
    fn new(mut connection: Connection) -> Box<Self> {
        connection.set_buffer_limit(None);
        let inbox = vec![0; SMALLEST_INBOX];
        let (outbox, sent, unread) = Default::default();
        Box::new(Self { connection, outbox, sent, inbox, unread, end: None, has_unread: false })
    }

    /// Goes on with the handshake. Once that is over, a value that only its two ends know.
    pub fn binding(&mut self, socket: &Fd) -> Result<Option<[u8; 32]>, Errno> {
        loop {
            self.flush(socket)?;
            if !self.connection.is_handshaking() {
                let binding =
                    self.connection.export_keying_material([0; _], b"EXPORTER-weft", None);
                return binding.map(Some).map_err(|_| Errno::BADMSG);
            }
            if !self.decrypt(socket) {
                return self.end.map_or(Ok(None), |end| end.and(Err(Errno::CONNRESET)));
            }
        }
    }

    /// How many encrypted bytes the socket has yet to take.
    pub fn held_back(&self) -> usize {
        self.outbox.len() - self.sent
    }

    fn collect_records(&mut self) {
        while self.connection.wants_write() && self.connection.write_tls(&mut self.outbox).is_ok() {
        }
    }

    /// True once the socket has taken all that has been encrypted.
    fn flush(&mut self, socket: &Fd) -> Result<bool, Errno> {
        self.collect_records();
        if self.held_back() > 0 {
            match net::send(socket, &self.outbox[self.sent..], SendFlags::NOSIGNAL) {
                Ok(len) => self.sent += len,
                Err(Errno::AGAIN) => {}
                Err(errno) => return Err(errno),
            }
        }
        if self.sent == self.outbox.len() {
            self.outbox.clear();
            self.sent = 0;
        }
        Ok(self.held_back() == 0)
    }

    pub fn send(&mut self, socket: &Fd, parts: &[IoSlice]) -> Result<usize, Errno> {
        let (total, mut taken) = (parts.iter().map(|part| part.len()).sum(), 0);
        loop {
            match self.flush(socket) {
                Ok(true) if taken < total => {
                    while taken < total && self.outbox.len() < BATCH {
                        taken += self.encrypt(parts, taken)?;
                        self.collect_records();
                    }
                }
                Ok(false) if taken == 0 => return Err(Errno::AGAIN),
                Err(Errno::NOBUFS | Errno::NOMEM | Errno::INTR) if taken > 0 => return Ok(taken),
                Err(errno) => return Err(errno),
                Ok(_) => return Ok(taken),
            }
        }
    }

    /// Encrypts one record of `parts`, leaving out their first `skip` bytes.
    fn encrypt(&mut self, parts: &[IoSlice], mut skip: usize) -> Result<usize, Errno> {
        let (mut batch, mut room) = (smallvec::SmallVec::<[_; 8]>::new(), RECORD);
        for part in parts {
            let rest = part.get(skip..).unwrap_or_default();
            skip = skip.saturating_sub(part.len());
            let rest = &rest[..rest.len().min(room)];
            room -= rest.len();
            batch.extend((!rest.is_empty()).then(|| IoSlice::new(rest)));
        }
        self.connection.writer().write_vectored(&batch).ok().filter(|&len| len > 0).ok_or(Errno::IO)
    }

    pub fn receive(&mut self, socket: &Fd, parts: &mut [IoSliceMut]) -> Result<usize, Errno> {
        let (mut filled, mut is_drained) = (0, false);
        self.has_unread = true;
        for part in parts {
            let mut room = &mut part[..];
            while !room.is_empty() {
                if let Ok(len @ 1..) = self.connection.reader().read(room) {
                    (filled, room) = (filled + len, &mut room[len..]);
                    continue;
                }
                if (is_drained && filled > 0) || !self.decrypt(socket) {
                    self.has_unread = self.end.is_some() && filled > 0;
                    return match self.end {
                        _ if filled > 0 => Ok(filled),
                        Some(end) => end.map(|()| 0),
                        None => Err(Errno::AGAIN),
                    };
                }
                is_drained = self.unread.is_empty() && self.unread.end < self.inbox.len();
            }
        }
        Ok(filled)
    }

    /// Gives rustls some more bytes. False if there are none.
    fn decrypt(&mut self, socket: &Fd) -> bool {
        if self.end.is_some() {
            return false;
        }
        if self.unread.is_empty() {
            if self.unread.end == self.inbox.len() && self.inbox.len() < BATCH {
                self.inbox = vec![0; 2 * self.inbox.len()];
            }
            self.unread = 0..0;
            match net::recv(socket, &mut self.inbox[..], RecvFlags::empty()) {
                Ok((0, _)) => self.end = Some(Ok(())),
                Ok((len, _)) => self.unread = 0..len,
                Err(Errno::AGAIN | Errno::INTR) => {}
                Err(errno) => self.end = Some(Err(errno)),
            }
            if self.unread.is_empty() {
                return false;
            }
        }
        let read = self.connection.read_tls(&mut &self.inbox[self.unread.clone()]);
        match (read, self.connection.process_new_packets()) {
            (Ok(len @ 1..), Ok(_)) => self.unread.start += len,
            (_, Err(error)) => {
                log::warn!("an encrypted connection is dropped: {error}");
                self.end = Some(Err(Errno::BADMSG));
            }
            _ => self.end = Some(Err(Errno::BADMSG)),
        }
        // The records before a bad one are good.
        true
    }

    /// Frees the memory of a burst that is over.
    pub fn trim(&mut self) {
        self.outbox.shrink_to(SMALLEST_INBOX);
        if self.unread.is_empty() && self.inbox.len() > SMALLEST_INBOX {
            (self.inbox, self.unread) = (vec![0; SMALLEST_INBOX], 0..0);
        }
    }
}
