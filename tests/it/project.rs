//! What the manual shows runs.

use crate::support::*;

#[test]
fn the_manuals_commands_run() {
    scenario("manual", "DDLAKE_PYTHON");
}
