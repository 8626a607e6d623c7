//! Who may talk to an endpoint: whoever can prove the token in its address, and the job key.

use std::io;
use std::net::{IpAddr, SocketAddr};

use weft_fabric::address::{Address, InstanceId};
use weft_os::random;

/// An endpoint's own name and secrets.
#[derive(Clone)]
pub struct Identity {
    address: Address,
    instance_id: InstanceId,
    public: bool,
    job_key: Vec<u8>,
    /// The traffic class that its IP packets are marked with.
    pub dscp: u8,
    /// Whether it is for connections. Those have other secrets than connectionless endpoints, so
    /// that neither takes the other's messages for its own.
    pub is_connected: bool,
}

impl Identity {
    /// A new instance at `socket_addr`. Only a `public` one can be reached by a plain address.
    pub fn new(socket_addr: SocketAddr, public: bool, job_key: Vec<u8>) -> io::Result<Self> {
        let instance_id = InstanceId::MIN | u64::from_ne_bytes(random()?);
        let address = Address::full(socket_addr, instance_id, random()?);
        Ok(Self { address, instance_id, public, job_key, dscp: 0, is_connected: false })
    }

    /// Takes the instance and the token of an earlier endpoint's address, if that is full.
    pub fn take_over(&mut self, earlier: &Address) {
        if let Some(instance_id) = earlier.instance_id() {
            self.instance_id = instance_id;
            self.address = Address::full(self.address.socket_addr(), instance_id, *earlier.token());
        }
    }

    /// Records the socket address that a transport has bound.
    pub fn set_socket_addr(&mut self, socket_addr: SocketAddr) {
        self.address = Address::full(socket_addr, self.instance_id, *self.address.token());
    }

    /// Records the port that a transport has bound.
    pub fn set_port(&mut self, port: u16) {
        let mut socket_addr = self.address.socket_addr();
        socket_addr.set_port(port);
        self.set_socket_addr(socket_addr);
    }

    /// Records the further hosts at which a transport listens.
    pub fn set_alternates(&mut self, hosts: impl IntoIterator<Item = IpAddr>) {
        self.address = self.address.with_alternates(hosts);
    }

    /// Whether anyone who can connect is admitted.
    pub fn admits_anyone(&self) -> bool {
        self.public && self.job_key.is_empty()
    }

    /// The endpoint's full address.
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// The endpoint's instance.
    pub fn instance_id(&self) -> InstanceId {
        self.instance_id
    }

    /// Whether a plain address reaches it.
    pub fn is_public(&self) -> bool {
        self.public
    }

    /// What this endpoint must prove to authenticate at `peer`.
    pub fn secret_for(&self, peer: &Address) -> Secret {
        let purpose =
            if self.is_connected { "weft 1 connection secret" } else { "weft 1 admission secret" };
        let mut hasher = blake3::Hasher::new_derive_key(purpose);
        Secret(hasher.update(peer.token()).update(&self.job_key).finalize().into())
    }

    /// What a client must prove who asked for `instance_id`, or for a plain address.
    /// `None` if this endpoint does not answer to that.
    pub fn required_secret(&self, instance_id: Option<InstanceId>) -> Option<Secret> {
        match instance_id {
            Some(asked) => (asked == self.instance_id).then(|| self.secret_for(&self.address)),
            None => self.public.then(|| self.secret_for(&self.address.without_token())),
        }
    }
}

/// A key that both sides derive and neither sends.
#[derive(Clone)]
pub struct Secret([u8; 32]);

/// In constant time.
impl PartialEq for Secret {
    fn eq(&self, other: &Self) -> bool {
        blake3::Hash::from(self.0) == other.0
    }
}

impl Secret {
    /// A proof of knowing the secret, good only for this `transcript`.
    pub fn prove(&self, transcript: &[&[u8]]) -> [u8; 32] {
        let mut hasher = blake3::Hasher::new_keyed(&self.0);
        for part in transcript {
            hasher.update(&(part.len() as u64).to_le_bytes()).update(part);
        }
        hasher.finalize().into()
    }

    /// A secret of its own for the session with this number.
    pub fn for_session(&self, number: u64) -> Self {
        Self(self.prove(&[b"session", &number.to_le_bytes()]))
    }

    /// Checks a proof, in constant time.
    pub fn verify(&self, transcript: &[&[u8]], proof: &[u8; 32]) -> bool {
        blake3::Hash::from(self.prove(transcript)) == *proof
    }
}
