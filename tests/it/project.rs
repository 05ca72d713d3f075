//! The code keeps to the layout that the docs give, and what they show runs.

use std::path::Path;

use crate::support::*;

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|letter: char| !letter.is_alphanumeric() && letter != '_').filter(|word| !word.is_empty())
}

/// The names that follow `crate::`, alone or in braces.
fn imports(code: &str) -> Vec<&str> {
    let paths = code.split("crate::").skip(1).flat_map(|rest| match rest.strip_prefix('{') {
        Some(names) => names.split(';').next().unwrap().split(',').collect(),
        None => vec![rest],
    });
    paths.filter_map(|path| words(path).next()).collect()
}

#[test]
fn a_folder_imports_only_from_those_above_it() {
    let table =
        include_str!("../../docs/architecture.md").split("\n## ").find(|part| part.starts_with("The code")).unwrap();
    let cells = table.lines().filter_map(|line| line.strip_prefix("| `")?.split('|').next());
    let order: Vec<_> = cells.flat_map(words).filter(|word| *word != "rs").collect();
    let exports: Vec<_> = include_str!("../../operators/lib.rs").split("pub use ").skip(1).collect();
    let rank = |name: &str| {
        let export = exports.iter().find(|export| words(export.split(';').next().unwrap()).any(|word| word == name));
        let folder = if order.contains(&name) { Some(name) } else { export.and_then(|export| words(export).next()) };
        order.iter().position(|known| Some(*known) == folder).unwrap_or_else(|| panic!("{name} has no place"))
    };
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("operators");
    for path in files_in(&root) {
        let folder = words(path.strip_prefix(&root).unwrap().to_str().unwrap()).next().unwrap();
        if folder == "lib" {
            continue;
        }
        let text = std::fs::read_to_string(&path).unwrap();
        let code: String = text.lines().filter(|line| !line.trim_start().starts_with("//")).collect();
        for name in imports(&code) {
            assert!(rank(name) <= rank(folder), "{path:?} imports {name}");
        }
        let barred = match folder {
            "row" | "protocol" => &["timely::", "tokio::", "object_store::", "std::fs"][..],
            "table" => &["timely::"],
            _ => &[],
        };
        assert_eq!(barred.iter().find(|name| code.contains(**name)), None, "{path:?}");
    }
}

#[test]
fn the_manuals_commands_run() {
    scenario("manual", "DDLAKE_PYTHON");
}

#[test]
fn the_sources_page_shows_an_example_that_runs() {
    let snippet = include_str!("../../docs/reference/source.md").split("```").nth(1).unwrap();
    let documented: String = snippet.lines().skip(1).map(|line| format!("    /// {line}\n")).collect();
    assert!(
        documented.lines().count() > 5 && include_str!("../../operators/source/operators.rs").contains(&documented)
    );
}
