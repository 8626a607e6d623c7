//! `weft run` and `weft info`, as a user runs them.

use std::path::PathBuf;
use std::process::Command;
use std::{fs, process};

/// An installation whose provider file is empty, which is enough for whoever does not load it.
struct Prefix(PathBuf);

impl Prefix {
    fn new(name: &str) -> Self {
        let name = format!("{name} {}", process::id());
        let prefix = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join(name);
        fs::create_dir_all(prefix.join("bin")).unwrap();
        fs::create_dir_all(prefix.join("lib/libfabric")).unwrap();
        fs::hard_link(env!("CARGO_BIN_EXE_weft"), prefix.join("bin/weft")).unwrap();
        fs::write(prefix.join("lib/libfabric/libweft_fi.so"), "").unwrap();
        Self(prefix.canonicalize().unwrap())
    }

    /// The exit status, and standard output followed by standard error.
    fn weft(&self, variables: &[(&str, &str)], arguments: &[&str]) -> (i32, String) {
        let mut command = Command::new(self.0.join("bin/weft"));
        command.env_clear().env("FI_WEFT_IFACE", "lo").envs(variables.iter().copied());
        let output = command.args(arguments).output().unwrap();
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        (output.status.code().unwrap(), text)
    }
}

impl Drop for Prefix {
    fn drop(&mut self) {
        _ = fs::remove_dir_all(&self.0);
    }
}

#[test]
fn what_the_user_has_set_wins() {
    let prefix = Prefix::new("wins");
    let show = ["run", "sh", "-c", "echo $FI_PROVIDER $OMPI_MCA_pml $FI_PROVIDER_PATH"];
    let ours = prefix.0.join("lib/libfabric").display().to_string();
    assert_eq!(prefix.weft(&[], &show), (0, format!("weft cm {ours}\n")));

    let set =
        [("FI_PROVIDER", "weft_tcp"), ("OMPI_MCA_pml", "ob1"), ("FI_PROVIDER_PATH", "/other")];
    assert_eq!(prefix.weft(&set, &show), (0, format!("weft_tcp ob1 /other:{ours}\n")));
    let named = prefix.weft(&set, &["run", "-p", "weft_shm", "--", "printenv", "FI_PROVIDER"]);
    assert_eq!(named, (0, "weft_shm\n".into()));
}

#[test]
fn an_alias_is_loaded_before_every_other_provider() {
    let prefix = Prefix::new("alias");
    let script = "echo $FI_PROVIDER $FI_WEFT_ALIAS $FI_PROVIDER_PATH";
    let show = ["run", "--as", "TCP", "sh", "-c", script];
    let (status, text) = prefix.weft(&[], &show);
    assert!(status == 2 && text.contains("needs libweft_alias_fi.so"), "{text}");

    let ours = prefix.0.join("lib/libfabric").display().to_string();
    fs::write(format!("{ours}/libweft_alias_fi.so"), "").unwrap();
    assert_eq!(prefix.weft(&[], &show), (0, format!("tcp,weft tcp {ours}\n")));
    let path = format!("@/other:{ours}");
    let set = [("FI_PROVIDER", "verbs,weft_efa"), ("FI_PROVIDER_PATH", &path)];
    assert_eq!(prefix.weft(&set, &show), (0, format!("tcp,weft_efa tcp @{ours}:/other\n")));
    assert_eq!(prefix.weft(&[], &["run", "--as", "verbs", "true"]).0, 2);
}

#[test]
fn the_status_is_that_of_the_command() {
    let prefix = Prefix::new("status");
    assert_eq!(prefix.weft(&[], &["run", "--", "sh", "-c", "exit 42"]).0, 42);
    assert_eq!(prefix.weft(&[], &["run", "--", "no-such-program"]).0, 127);
}

#[test]
fn nothing_runs_that_could_not_use_weft() {
    let prefix = Prefix::new("refusals");
    let (status, text) = prefix.weft(&[("FI_WEFT_TIMEOUT", "soon")], &["run", "true"]);
    assert!(status == 2 && text.contains("FI_WEFT_TIMEOUT"), "{text}");

    fs::remove_dir_all(prefix.0.join("lib")).unwrap();
    let (status, text) = prefix.weft(&[], &["run", "true"]);
    assert!(status == 2 && text.contains("scripts/install.sh"), "{text}");
}

#[test]
fn doubtful_settings_are_named_once_before_the_job_starts() {
    let prefix = Prefix::new("doubtful");
    let show =
        ["run", "-p", "WEFT_Tcp", "sh", "-c", "echo $FI_PROVIDER $FI_WEFT_TIMEOUT$fi_weft_timeout"];
    let warning = "weft: fi_weft_timeout is taken as FI_WEFT_TIMEOUT; write it in upper case";
    let said = prefix.weft(&[("fi_weft_timeout", "1H")], &show);
    assert_eq!(said, (0, format!("weft_tcp 1H\n{warning}\n")));

    for (variable, value, warning) in [
        ("FI_WEFT_TIMOUT", "1h", "did you mean FI_WEFT_TIMEOUT?"),
        ("FI_WEFT_IFACE", "nowhere", "FI_WEFT_IFACE is \"nowhere\""),
    ] {
        let (status, text) = prefix.weft(&[(variable, value)], &["run", "true"]);
        assert!(status == 0 && text.lines().count() == 1 && text.contains(warning), "{text}");
    }
    assert_eq!(prefix.weft(&[("FI_WEFT_IFACE", "LO")], &["run", "true"]), (0, String::new()));
}

#[test]
fn info_tells_what_works_from_what_does_not() {
    let prefix = Prefix::new("info");
    let has = |text: &str, start: &str| {
        let words = |line: &str| line.split_whitespace().collect::<Vec<_>>().join(" ");
        text.lines().any(|line| words(line).starts_with(start))
    };
    let (status, text) = prefix.weft(&[("FI_WEFT_CROSS_COPY", "no")], &["info"]);
    assert_eq!(status, 1);
    for start in ["libfabric ok", "plugin FAILED", "weft_tcp ok", "-> unset FI_WEFT_CROSS_COPY"] {
        assert!(has(&text, start), "{start}:\n{text}");
    }
    assert!(!text.contains("by both processes"), "{text}");

    let (status, text) = prefix.weft(&[("FI_WEFT_IFACE", "nowhere")], &["info"]);
    assert!(status == 1 && has(&text, "settings FAILED FI_WEFT_IFACE"), "{text}");
}
