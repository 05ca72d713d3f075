//! This library beside its peers, on every target for speed and memory.
//!
//! Run it with `benches/run`, or `benches/run targets PART...` for some parts. Each measurement is a process of its
//! own, so that its memory and its CPU time are its own.

mod appends;
#[allow(dead_code)]
#[path = "../common/mod.rs"]
mod common;
mod floor;
mod large;
mod plot;
mod processes;
mod stream;
mod tpch;
mod updates;
mod views;
mod ways;
mod workload;

use std::process::ExitCode;

use common::Failure;
use processes::Task;

/// Unless a part says otherwise.
const WORKERS: usize = 2;

type Part = fn(&mut Report) -> Result<(), Failure>;

const PARTS: [(&str, Part); 22] = [
    ("updates", updates::beside_merge),
    ("sustained", updates::sustained),
    ("feed", updates::change_feed),
    ("partitions", updates::partitions),
    ("million", updates::million),
    ("spark", updates::beside_spark),
    ("tracked", updates::tracked),
    ("large", large::hundred_million),
    ("small-load", large::small_load),
    ("billion", large::billion),
    ("balance", updates::balance),
    ("workers", updates::workers),
    ("s3", updates::on_s3),
    ("appends", appends::bulk),
    ("one-row", appends::one_row),
    ("tpch", tpch::query_3),
    ("queries", views::tpch_queries),
    ("view", views::first_run),
    ("restart", views::restart),
    ("state", views::epoch),
    ("followed", views::followed),
    ("sweep", updates::sweep),
];

#[derive(Clone, Copy)]
enum Bound {
    AtLeast(f64),
    AtMost(f64),
}

#[derive(Default)]
struct Report {
    /// Each with whether it is met.
    lines: Vec<(String, bool)>,
    /// MERGE's mean seconds and bytes an epoch, once a part has needed them.
    merge: Option<(f64, f64)>,
}

impl Report {
    fn target(&mut self, what: &str, measured: f64, bound: Bound) {
        let (bound, is_met) = match bound {
            Bound::AtLeast(least) => (format!("At least {least}"), measured >= least),
            Bound::AtMost(most) => (format!("At most {most}"), measured <= most),
        };
        let (digits, verdict) = (if measured < 100.0 { 2 } else { 0 }, if is_met { "" } else { ", missed" });
        self.lines.push((format!("| {what} | {bound} | {measured:.digits$}{verdict} |"), is_met));
    }
}

fn main() -> Result<ExitCode, Failure> {
    let names: Vec<_> = std::env::args().skip(1).filter(|argument| argument != "--bench").collect();
    if let Some(task) = names.first().filter(|first| first.starts_with('{')) {
        return serde_json::from_str::<Task>(task)?.carry_out().map(|()| ExitCode::SUCCESS);
    }
    let known = PARTS.map(|(name, _)| name);
    if let Some(name) = names.iter().find(|name| !known.contains(&name.as_str())) {
        return Err(format!("there is no part {name}; the parts are {}", known.join(", ")).into());
    }
    let mut report = Report::default();
    for (name, part) in PARTS.iter().filter(|(name, _)| names.is_empty() || names.iter().any(|wanted| wanted == name)) {
        println!("\n## {name}");
        part(&mut report)?;
    }
    println!("\nEvery table was checked.\n\n| Ratio | Target | Measured |\n|---|---|---|");
    report.lines.iter().for_each(|(line, _)| println!("{line}"));
    Ok(if report.lines.iter().all(|(_, is_met)| *is_met) { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
