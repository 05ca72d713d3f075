//! A file is known by its bytes, and no line of it is loaded twice or cut off.

use std::fs::{self, File};
use std::io::Write;
use std::time::{Duration, SystemTime};

use rand::prelude::*;

use crate::support::*;

fn folder(table: &Table) -> String {
    format!("{}/in", table.scratch.path().display())
}

fn append(path: &str, text: impl AsRef<[u8]>) -> File {
    let mut file = File::options().append(true).create(true).open(path).unwrap();
    file.write_all(text.as_ref()).unwrap();
    file
}

fn set_time(path: &str, seconds: u64) {
    File::open(path).unwrap().set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(seconds)).unwrap();
}

fn gzip(text: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(text).unwrap();
    encoder.finish().unwrap()
}

/// Has another program, whose descriptors no child of this one shares, do something.
fn shell(script: &str) {
    assert!(std::process::Command::new("sh").args(["-c", script]).status().unwrap().success());
}

#[test]
fn each_line_is_loaded_once_however_files_grow_move_and_rotate() {
    for seed in 0..std::env::var("FILE_SEEDS").map_or(3, |seeds| seeds.parse().unwrap()) {
        let (mut rng, table) = (StdRng::seed_from_u64(seed), Table::new());
        let (mut root, mut names, mut lines) = (folder(&table), Vec::<String>::new(), 0);
        fs::create_dir_all(format!("{root}/done")).unwrap();
        for step in 0..40 {
            let (at, action) =
                (rng.random_range(0..names.len().max(1)), if names.is_empty() { 0 } else { rng.random_range(0..10) });
            let old = format!("{root}/{}", names.get(at).cloned().unwrap_or_default());
            let mut write = |path: &str, header: &str| {
                lines += 1;
                shell(&format!("printf '{header}{lines}\\n' >> {path}"));
            };
            match action {
                0 => {
                    write(&format!("{root}/{step}.csv"), "k\\n");
                    names.push(format!("{step}.csv"));
                }
                1 | 2 if !old.ends_with(".gz") => write(&old, ""),
                3 | 4 if !old.ends_with(".gz") => {
                    let new = format!("{}{step}.csv", ["", "done/"].choose(&mut rng).unwrap());
                    fs::rename(&old, format!("{root}/{new}")).unwrap();
                    let name = std::mem::replace(&mut names[at], new);
                    if action == 4 {
                        write(&old, "k\\n");
                        names.push(name);
                    }
                }
                // These give it another inode, and it is known by its name only once that is recorded.
                5..=7 if !old.ends_with(".gz") => {
                    write(&format!("{root}/{step}.csv"), "k\\n");
                    table.load(&[&root], "").ok();
                    if action == 5 {
                        let new = format!("{}{step}", folder(&table));
                        shell(&format!("cp -a {root} {new} && rm -r {root}"));
                        root = new;
                        write(&format!("{root}/{step}b.csv"), "k\\n");
                        table.load(&[&root], "").ok();
                    } else if action == 6 {
                        (0..rng.random_range(0..2)).for_each(|_| write(&old, ""));
                        shell(&format!("gzip {old}"));
                        names[at] += ".gz";
                    } else {
                        write(&old, "");
                        shell(&format!("cp {old} {old}.{step} && : > {old}"));
                        names[at] += &format!(".{step}");
                        table.load(&[&root], "").ok();
                    }
                }
                _ => _ = table.load(&[&root], "").ok(),
            }
        }
        table.load(&[&root], "").ok();
        let mut expected: Vec<_> = (1..=lines).map(|line| line.to_string()).collect();
        expected.sort();
        assert_eq!(table.rows(), expected, "seed {seed}");
    }
}

#[test]
fn equal_bytes_are_a_move_a_second_delivery_or_a_question() {
    let table = Table::new();
    let deliver = |name: &str, seconds| set_time(&table.file(&format!("in/{name}"), "k\n1\n"), seconds);
    let (root, count) = (folder(&table), || table.rows().len());
    deliver("a.csv", 100);
    table.load(&[&root], "").ok();
    deliver("b.csv", 100);
    table.load(&[&root], "").ok();
    assert_eq!(count(), 2);
    deliver("c.csv", 100);
    deliver("d.csv", 200);
    shell(&format!("rm {root}/a.csv {root}/b.csv"));
    table.load(&[&root], "").refused(&["d.csv has the bytes of", "`--on-duplicate skip`", "`--on-duplicate load`"]);
    assert_says(&table.load(&[&root], "--on-duplicate skip").ok().stderr, &["2 already loaded under another name"]);
    assert_eq!(count(), 2);
    table.load(&[&root], "--on-duplicate load").ok();
    table.load(&[&root], "").ok();
    assert_eq!(count(), 3);
    // The size and the time are those of the loaded file.
    set_time(&table.file("in/d.csv", "k\n2\n"), 200);
    table.load(&[&root], "").refused(&["d.csv has changed"]);
}

#[test]
fn a_follower_loads_a_rotated_log_once_while_the_new_one_is_unsettled() {
    let table = Table::new();
    let log = table.file("in/app.log", "k\n1\n");
    table.load(&[&folder(&table)], "").ok();
    shell(&format!("echo 2 >> {log}; mv {log} {log}.1; printf 'k\\n3\\n' > {log}"));
    let follower = Running::start(&mut table.load_command(&[&folder(&table)], "--follow --settle 400ms"));
    eventually("the old one is loaded", || {
        shell(&format!("touch {log}"));
        table.rows().len() > 1
    });
    eventually("the new one is loaded", || table.rows().len() > 2);
    follower.signal("INT");
    follower.wait().ok();
    assert_eq!(table.rows(), ["1", "2", "3"]);
}

#[test]
fn a_long_file_is_known_when_it_is_decompressed_and_doubted_when_a_copy_has_grown() {
    let (table, lines) = (Table::new(), (0..2000).map(|k| format!("{k}\n")).collect::<String>());
    let (root, file) = (folder(&table), table.file("in/a.csv.gz", gzip(format!("k\n{lines}").as_bytes())));
    table.load(&[&root], "").ok();
    shell(&format!("gunzip {file}"));
    table.file("in/b.csv", "k\n-1\n");
    table.load(&[&root], "").ok();
    shell(&format!("cd {root}; echo -2 >> a.csv; cp a.csv c.csv; rm a.csv"));
    table.load(&[&root], "").refused(&["c.csv begins with the bytes of"]);
    table.load(&[&root], "--on-duplicate skip").ok();
    assert_eq!(table.rows().len(), 2002);
    shell(&format!("cd {root}; printf 'k\\n-3\\n' | tee x.csv > y.csv"));
    table.load(&[&format!("{root}/x.csv")], "").ok();
    table.load(&[&format!("{root}/y.csv")], "").refused(&["`--on-duplicate load`"]);
}

#[test]
fn no_rows_are_replaced_while_a_file_is_being_written_again() {
    for flags in ["--set write_mode=overwrite", "--set write_mode=mirror --set on_restart=reconcile"] {
        let table = Table::new();
        let (file, _) = (table.file("in/a.csv", "k\n1\n2\n"), table.file("in/b.csv", "k\n3\n"));
        table.load(&[&folder(&table)], flags).ok();
        let mut open = File::create(file).unwrap();
        for text in ["", "k\n1\n"] {
            open.write_all(text.as_bytes()).unwrap();
            table.load(&[&folder(&table)], flags).refused(&["a.csv is", "being written"]);
        }
        assert_eq!(table.rows().len(), 3);
    }
}

#[test]
fn a_grown_file_goes_on_in_any_format_and_an_altered_last_line_is_a_change() {
    let utf_16 = |text: &str| text.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>();
    let cases = [
        (b"Title\n\nk,v\r\n1,a".to_vec(), b"\r\n2,b\r\n".to_vec()),
        (b"[{\"k\": 1,\n\"v\": \"a\"}]\n".to_vec(), b"[{\"k\": 2,\n\"v\": \"b\"}]".to_vec()),
        (gzip(b"k,v\n1,a\n"), gzip(b"2,b\n")),
        (utf_16("\u{feff}k,v\n1,a\n"), utf_16("2,b\n")),
    ];
    for (first, rest) in cases {
        let table = Table::new();
        let file = table.file("a", first);
        table.load(&[&file], "").ok();
        shell(&format!("cat {} >> {file}", table.file("rest", rest)));
        assert_says(&table.load(&[&file], "").ok().stderr, &["read 1 row"]);
        assert_eq!(table.rows(), ["1|a", "2|b"]);
    }
    let table = Table::new();
    let file = table.file("a.csv", "k\n1\n12");
    table.load(&[&file], "").ok();
    table.load(&[&table.file("a.csv", "k\n1\n12\nx\n")], "").refused(&["line 4"]);
    table.load(&[&table.file("a.csv", "k\n1\n12345\n")], "").refused(&["has changed"]);
}

#[test]
fn only_the_whole_records_of_an_open_file_are_loaded() {
    let table = Table::new();
    table.file("in/_SUCCESS", "");
    let (root, compressed) = (folder(&table), gzip(b"k,v\n7,x\n"));
    let mut plain = append(&format!("{root}/a.csv"), "k,v\n");
    let mut zipped = append(&format!("{root}/b.gz"), &compressed[..20]);
    assert_says(&table.load(&[&root], "").ok().stderr, &["nothing new", "2 still being written"]);
    for (text, rows) in [("1,a\n12", "1|a"), ("345,\"b\nc", "1|a"), ("\"\n3,d", "12345|b\nc 1|a")] {
        plain.write_all(text.as_bytes()).unwrap();
        table.load(&[&root], "").ok();
        assert_eq!(table.rows().join(" "), rows);
    }
    let follower = Running::start(&mut table.load_command(&[&root], "--follow --settle 20ms"));
    eventually("it has looked", || follower.stderr().contains("still being written"));
    zipped.write_all(&compressed[20..]).unwrap();
    drop((plain, zipped));
    eventually("the rest is loaded", || table.rows().len() == 4);
    follower.signal("INT");
    follower.wait().ok();
    assert_eq!(table.rows(), ["12345|b\nc", "1|a", "3|d", "7|x"]);
}

#[test]
fn an_upsert_by_name_refuses_a_late_file_anywhere_in_its_input_and_not_an_archived_one() {
    let (table, flags) = (Table::new(), "--set merge_keys=k");
    let (root, deliver) = (folder(&table), |name: &str| table.file(&format!("in/{name}"), format!("k,v\n1,{name}\n")));
    _ = ["01/a", "02/a"].map(deliver);
    table.load(&[&root], flags).ok();
    shell(&format!("mkdir {root}/done && mv {root}/01/a {root}/done"));
    deliver("03/a");
    table.load(&[&root], flags).ok();
    shell(&format!("rm -r {root}/03"));
    deliver("02/b");
    table.load(&[&root], flags).refused(&["02/b has new rows", "03/a", "`--on-late load`"]);
    assert_says(&table.load(&[&root], &format!("{flags} --on-late skip")).ok().stderr, &["1 older by name"]);
    assert_eq!(table.rows(), ["1|03/a"]);
    let late = deliver("01/b");
    table.load(&[&format!("{root}/01"), &format!("{root}/02")], flags).refused(&["01/b has new rows"]);
    table.load(&[&late], &format!("{flags} --on-late load")).ok();
    assert_eq!(table.rows(), ["1|01/b"]);
}

#[test]
fn an_upsert_asks_which_file_is_newer_if_names_and_times_disagree() {
    for (order, row) in [("name", "1|jan"), ("time", "1|feb")] {
        let table = Table::new();
        for (month, day) in [("jan", 31), ("feb", 59)] {
            set_time(&table.file(&format!("in/{month}.csv"), format!("k,v\n1,{month}\n")), day * 86400);
        }
        let folder = format!("{}/in", table.scratch.path().display());
        table.load(&[&folder], "--set merge_keys=k").refused(&["feb.csv sorts before", &format!("--order {order}")]);
        table.load(&[&folder], &format!("--set merge_keys=k --order {order}")).ok();
        assert_eq!(table.rows(), [row]);
    }
}
