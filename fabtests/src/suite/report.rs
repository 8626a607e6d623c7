//! Results, as text, JUnit XML and JSON.

use std::fmt;
use std::time::Duration;

use serde::Serialize;

use crate::job::{Target, Verdict};
use crate::text::escape_xml;

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Outcome {
    Passed,
    Failed,
    Skipped,
}

/// One run of one case.
#[derive(Serialize)]
pub struct Record {
    provider: String,
    origin: String,
    name: String,
    outcome: Outcome,
    #[serde(skip_serializing_if = "String::is_empty")]
    reason: String,
    seconds: f64,
}

impl Record {
    pub fn new(target: &Target, name: String, verdict: Verdict, time: Duration) -> Record {
        let (outcome, reason) = match verdict {
            Verdict::Passed(_) => (Outcome::Passed, String::new()),
            Verdict::Failed(why) => (Outcome::Failed, why),
            Verdict::Skipped(why) => (Outcome::Skipped, why),
        };
        let (provider, origin) = (target.name.clone(), target.origin.clone());
        Record { provider, origin, name, outcome, reason, seconds: time.as_secs_f64() }
    }

    pub fn passed(&self) -> bool {
        self.outcome == Outcome::Passed
    }
}

impl fmt::Display for Record {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Record { name, reason, seconds, .. } = self;
        match self.outcome {
            Outcome::Passed => write!(f, "  ok    {name} ({seconds:.2} s)"),
            Outcome::Skipped => write!(f, "  skip  {name}: {reason}"),
            Outcome::Failed => {
                write!(f, "  FAIL  {name}\n        {}", reason.replace('\n', "\n        "))
            }
        }
    }
}

pub struct Totals {
    pub passed: usize,
    pub failed: usize,
    pub skipped: usize,
}

impl Totals {
    pub fn of(records: &[Record]) -> Totals {
        let count = |outcome| records.iter().filter(|record| record.outcome == outcome).count();
        Totals {
            passed: count(Outcome::Passed),
            failed: count(Outcome::Failed),
            skipped: count(Outcome::Skipped),
        }
    }
}

impl fmt::Display for Totals {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} passed, {} failed, {} skipped", self.passed, self.failed, self.skipped)
    }
}

pub fn json(records: &[Record]) -> String {
    let Totals { passed, failed, skipped } = Totals::of(records);
    let report = serde_json::json!({
        "version": 1, "passed": passed, "failed": failed, "skipped": skipped, "cases": records,
    });
    format!("{report:#}")
}

pub fn junit(records: &[Record]) -> String {
    let mut xml = String::from("<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites>\n");
    for suite in records.chunk_by(|a, b| a.provider == b.provider) {
        let (provider, tests) = (escape_xml(&suite[0].provider), suite.len());
        let Totals { failed, skipped, .. } = Totals::of(suite);
        xml += &format!(
            r#"  <testsuite name="{provider}" tests="{tests}" failures="{failed}" skipped="{skipped}">"#
        );
        for Record { name, outcome, reason, seconds, .. } in suite {
            let (name, reason) = (escape_xml(name), escape_xml(reason));
            xml += &format!(
                "\n    <testcase classname=\"{provider}\" name=\"{name}\" time=\"{seconds:.3}\""
            );
            xml += &match outcome {
                Outcome::Passed => "/>".into(),
                Outcome::Failed => format!(r#"><failure message="{reason}"/></testcase>"#),
                Outcome::Skipped => format!(r#"><skipped message="{reason}"/></testcase>"#),
            };
        }
        xml += "\n  </testsuite>\n";
    }
    xml + "</testsuites>"
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_reaches_every_format() {
        let target = Target { name: "tcp".into(), origin: "libfabric 2.6".into() };
        let verdict = Verdict::Failed("1 < 2 & \"x\"\nat line 3".into());
        let records = [Record::new(&target, "peek/miss".into(), verdict, Duration::ZERO)];

        assert_eq!(Totals::of(&records).to_string(), "0 passed, 1 failed, 0 skipped");
        assert!(
            junit(&records)
                .contains(r#"<failure message="1 &#60; 2 &#38; &#34;x&#34;&#10;at line 3"/>"#)
        );
        let parsed: serde_json::Value = serde_json::from_str(&json(&records)).unwrap();
        assert_eq!(parsed["cases"][0]["outcome"], "failed");
    }
}
