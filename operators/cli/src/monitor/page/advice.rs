//! The page's advice: what `ddlake advise` finds in a table, and what would shorten a run's longest stage.

use differential_deltalake_delta::stream::run_record::RunRecord;
use differential_deltalake_engine::committer::Activity;
use maud::{Markup, html};

use crate::monitor::advisor::Review;
use crate::monitor::display::{self, duration};

pub fn of_table(review: Option<&Review>) -> Markup {
    html! {
        h3 { "Advice for the table" @if let Some(review) = review { span .quiet { "as of " (display::time(review.time)) } } }
        @match review.map(|review| &review.findings) {
            None => p .quiet { "Reviewing the table…" },
            Some(Err(error)) => p .problem { "The table cannot be reviewed: " (error.to_string()) },
            Some(Ok(findings)) if findings.is_empty() => p .quiet { "No findings. Its files and its log are in good shape." },
            Some(Ok(findings)) => @for finding in findings {
                p .finding data-key=(finding.kind) {
                    b { (finding.kind.replace('_', " ")) ": " } (finding.evidence) code { (finding.command) } (finding.advice)
                }
            },
        }
    }
}

pub fn of_run(record: &RunRecord) -> Markup {
    let total = record.stage_ms.values().copied().fold(0, u64::saturating_add);
    let longest = record.stage_ms.iter().max_by_key(|(_, spent)| **spent).filter(|_| total > 0);
    let Some((stage, spent)) = longest else { return html! {} };
    let (name, advice) = match stage {
        Activity::Start => (
            "start",
            "A start reads the keys that no stored index covers. One run that follows its input pays for that once.",
        ),
        Activity::Input => (
            "input",
            "The table kept up with what it was given. If the run is behind its input, the time goes into reading and transforming that, which more workers share.",
        ),
        Activity::Apply => ("apply", "Give the run a worker for each core."),
        Activity::Write => (
            "write",
            "Give the run a worker for each core, and check the store's speed. Each partition that a commit touches costs a file.",
        ),
        Activity::Commit => {
            ("commit", "Each commit waits for the store. With a longer trigger, such as 1s, there are fewer.")
        }
        Activity::Finish => (
            "finish",
            "The run waited for its last compactions and checkpoint. One run that follows its input does those beside its commits.",
        ),
    };
    html! {
        h3 { "Advice for the run" }
        p { "It spent " (duration(*spent as f64)) " of " (duration(total as f64)) " in the stage " b { (name) } ". " (advice) }
    }
}
