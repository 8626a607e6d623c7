//! The `weft` command, as a user runs it. The provider is libfabric's own `tcp`, on loopback.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

fn weft(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_weft"));
    command.args(arguments.split(' ')).env("FI_TCP_IFACE", "lo").env("FI_NET_IFACE", "lo");
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// The exit status, standard output and standard error.
fn finish(child: Child) -> (i32, String, String) {
    let output = child.wait_with_output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (output.status.code().unwrap(), text(output.stdout), text(output.stderr))
}

fn run(arguments: &str) -> (i32, String, String) {
    finish(weft(arguments).spawn().unwrap())
}

fn eventually<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = attempt() {
            return value;
        }
        assert!(start.elapsed() < Duration::from_secs(20), "timed out");
        thread::sleep(Duration::from_millis(2));
    }
}

/// Starts a case that takes seconds, and returns the command and its two ranks.
fn start_long_case(options: &str) -> (Child, Vec<Pid>) {
    let child = weft(&format!("test -p tcp --slow huge {options}")).spawn().unwrap();
    let is_busy = |pid: &Pid| {
        let pages = fs::read_to_string(format!("/proc/{}/statm", pid.as_raw_pid())).ok();
        let pages = pages.and_then(|pages| pages.split(' ').nth(1)?.parse::<usize>().ok());
        pages.is_some_and(|pages| pages * rustix::param::page_size() > 200 << 20)
    };
    let ranks = eventually(|| {
        let ranks = children(child.id());
        (ranks.len() == 2 && ranks.iter().all(is_busy)).then_some(ranks)
    });
    (child, ranks)
}

/// The state and the parent of a process.
fn status(pid: Pid) -> Option<(String, u32)> {
    let stat = fs::read_to_string(format!("/proc/{}/stat", pid.as_raw_pid())).ok()?;
    let mut fields = stat.rsplit_once(") ")?.1.split(' ');
    Some((fields.next()?.into(), fields.next()?.parse().ok()?))
}

fn children(parent: u32) -> Vec<Pid> {
    let pid = |entry: fs::DirEntry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?);
    let all = fs::read_dir("/proc").unwrap().flatten().filter_map(pid);
    all.filter(|&pid| status(pid).is_some_and(|(_, found)| found == parent)).collect()
}

fn has_ended(pid: Pid) -> bool {
    status(pid).is_none_or(|(state, _)| state == "Z")
}

#[test]
fn passes_and_skips_are_counted() {
    let (status, out, _) = run("test -p tcp message/no_buffer getinfo/profile");
    assert_eq!((status, out.lines().last()), (0, Some("1 passed, 0 failed, 1 skipped")), "{out}");
}

#[test]
fn a_report_on_standard_output_has_it_to_itself() {
    let report: Value = serde_json::from_str(&run("test -p tcp no_buffer --json -").1).unwrap();
    assert_eq!(report["cases"][0]["name"], "message/no_buffer");
    assert!(run("test -p tcp no_buffer --junit -").1.starts_with("<?xml"));
}

#[test]
fn the_list_obeys_filters() {
    assert_eq!(run("test --list peek/discard --skip claim").1, "peek/discard_at_once\n");
    assert_eq!(run("bench --list latency -s 8,64k").1, "latency 8 B\nlatency 64 KiB\n");
}

#[test]
fn mistakes_are_named() {
    for (arguments, named) in [
        ("test -p tcp no_such_case", "no_such_case"),
        ("test -p tcp gpu_lifetime/", "--memory"),
        ("test -p no_such_provider", "no_such_provider"),
        ("test -p tcp --memory paper", "cuda-managed"),
        ("test -p tcp --json /no/such/folder", "/no/such/folder"),
        ("bench -p tcp -s 8x", "64k"),
        ("bench --distance --cores 0,0", "two cores"),
        ("bench --distance --cores 0,99999", "two cores"),
        ("bench -p tcp --threads 2 --threading domain", "one thread"),
    ] {
        let (status, _, error) = run(arguments);
        assert!(status == 2 && error.contains(named), "{arguments}: {status}, {error}");
    }
}

#[test]
fn a_crash_fails_its_case() {
    let (child, ranks) = start_long_case("-v");
    kill_process(ranks[1], Signal::KILL).unwrap();
    let (status, out, _) = finish(child);
    assert_eq!((status, out.lines().last()), (1, Some("0 passed, 1 failed, 0 skipped")), "{out}");
}

#[test]
fn a_hang_fails_its_case_and_leaves_no_process() {
    let (child, ranks) = start_long_case("--timeout 3");
    kill_process(ranks[1], Signal::STOP).unwrap();
    let (status, out, _) = finish(child);
    assert!(status == 1 && out.contains("timed out"), "{out}");
    assert!(ranks.into_iter().all(has_ended));
}

#[test]
fn ranks_die_with_the_command() {
    let (mut child, ranks) = start_long_case("-v");
    ranks.iter().for_each(|&rank| kill_process(rank, Signal::STOP).unwrap());
    child.kill().and(child.wait()).unwrap();
    eventually(|| ranks.iter().copied().all(has_ended).then_some(()));
}

#[test]
fn two_hosts_share_a_run() {
    for (command, work) in [("test", "source_reported peer_pauses"), ("bench", "rate --time 10")] {
        let mut listener = weft(&format!("{command} --listen 127.0.0.1:0")).spawn().unwrap();
        let mut said = BufReader::new(listener.stderr.take().unwrap()).lines();
        let address = said.next().unwrap().unwrap().replace("Listening at ", "");
        let (status, out, error) = run(&format!("{command} -p tcp {work} --connect {address}"));
        if status != 0 {
            listener.kill().unwrap();
        }
        assert!(listener.wait().unwrap().success() && status == 0, "{out}{error}");
    }
}

#[test]
fn every_benchmark_yields_a_figure() {
    let kinds =
        "latency rate bandwidth write read write-both read-both match-posted match-unexpected";
    let (status, out, error) =
        run(&format!("bench -p tcp {kinds} -s 64 --queued 20 --time 5 --json -"));
    let report: Value = serde_json::from_str(&out).unwrap();
    let figures = report["results"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|row| row["seconds"].as_f64() > Some(0.0));
    assert_eq!((status, figures.count()), (0, 9), "{error}");
}

#[test]
fn threads_and_idle_peers_are_compared_with_the_first_row() {
    let (status, out, error) =
        run("bench --builtin -p weft rate write -s 8 --threads 1,2 --idle-peers 0,3 --time 5");
    let compared = out.lines().filter(|line| line.contains("× as fast as"));
    assert_eq!((status, compared.count()), (0, 6), "{out}{error}");
    assert!(out.contains("rate 8 B, 3 idle peers, 2 threads is"), "{out}");
}

#[test]
fn a_comparison_is_plotted_beside_the_hardware() {
    let (status, plot, table) =
        run("bench -p tcp --vs tcp latency -s 8 --rounds 1 --time 5 --svg -");
    assert!(status == 0 && table.contains("bare socket"), "{table}");
    assert!(plot.starts_with("<svg") && plot.contains("<circle"), "{plot}");
}

#[test]
fn the_distance_between_two_cores_is_told() {
    let (status, out, error) = run("bench --distance");
    if rustix::thread::sched_getaffinity(None).unwrap().count() < 2 {
        return assert!(status != 0 && error.contains("two cores"), "{out}{error}");
    }
    let word = out.split_once(": a cache line takes ").map(|(word, _)| word);
    assert!(status == 0 && matches!(word, Some("near" | "far")), "{out}{error}");
}
