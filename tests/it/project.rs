//! What the manual shows runs.

use crate::support::*;

#[test]
fn the_manuals_commands_run() {
    scenario("manual", "DDLAKE_PYTHON");
}

#[test]
fn the_sources_page_shows_an_example_that_runs() {
    let snippet = include_str!("../../docs/reference/source.md").split("```").nth(1).unwrap();
    let documented: String = snippet.lines().skip(1).map(|line| format!("    /// {line}\n")).collect();
    assert!(
        documented.lines().count() > 5
            && include_str!("../../operators/dataflow/src/source/operators.rs").contains(&documented)
    );
}
