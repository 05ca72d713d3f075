//! `ddlake delete --purge` leaves no trace of a row in the table's folder.

use std::path::Path;

use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;

use crate::support::*;

const SECRET: &str = "a-secret";

/// The files and folders whose name, bytes or decoded rows hold the secret.
fn traces(folder: &Path) -> Vec<String> {
    let mut found = Vec::new();
    for path in std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        let mut text = path.display().to_string();
        if path.is_dir() {
            found.extend(traces(&path));
        } else if let Ok(bytes) = std::fs::read(&path) {
            text += &String::from_utf8_lossy(&bytes);
            let batches =
                ParquetRecordBatchReaderBuilder::try_new(bytes::Bytes::from(bytes)).and_then(|own| own.build());
            batches.into_iter().flatten().for_each(|batch| text += &row_texts(&batch.unwrap()).concat());
        }
        found.extend(text.contains(SECRET).then(|| path.display().to_string()));
    }
    found
}

#[track_caller]
fn purge(table: &Table) -> String {
    assert_ne!(traces(&table.path), [""; 0]);
    let said = ddlake(&["delete", table.name(), "--where", &format!("name = '{SECRET}'"), "--purge"]).ok().stderr;
    assert_eq!(traces(&table.path), [""; 0], "{said}");
    said
}

fn input(table: &Table) -> String {
    format!("{}/in", table.scratch.path().display())
}

#[test]
fn no_file_of_any_layout_keeps_the_row() {
    let upsert = "--set merge_keys=name --set sequence_column=n";
    let layouts = [
        String::new(),
        format!("{upsert} --set change_data_feed=true"),
        format!("{upsert} --set deletion_vectors=false --set change_data_feed=true"),
        format!("{upsert} --set partition_columns=name --set change_data_feed=true"),
        format!("{upsert} --set write_mode=history"),
    ];
    std::thread::scope(|scope| {
        for flags in &layouts {
            scope.spawn(move || {
                let (table, flags) = (Table::new(), format!("{flags} --set checkpoint_interval=2"));
                (1..=5)
                    .for_each(|n| drop(table.file(&format!("in/{n}.csv"), format!("name,n\n{SECRET},{n}\nb,{n}\n"))));
                table.load(&[&input(&table)], &flags).ok();
                // A failed run's error quotes the row.
                let bad = table.file("bad.csv", format!("name,n\nb,{SECRET}\n"));
                table.load(&[&bad], &flags).refused(&[SECRET]);
                let (mut kept, version) = (table.rows(), table.version());
                kept.retain(|row| !row.contains(SECRET));

                let said = purge(&table);
                assert!(said.lines().next().unwrap().contains(&format!("ends time travel to versions 0 to {version}")));
                table.ddlake("read", &format!("--version {version}")).refused(&[]);
                assert_eq!(table.rows(), kept, "{flags}");
                table.verify();
                table.python(&format!("assert len(pa.table(DeltaTable(table).scan().read_all())) == {}", kept.len()));

                assert_says(&table.load(&[&input(&table)], &flags).ok().stderr, &["nothing new"]);
                if flags.contains("sequence") {
                    table.load(&[&table.file("again.csv", format!("name,n\n{SECRET},5\n"))], &flags).ok();
                    assert_eq!((table.rows(), traces(&table.path)), (kept, vec![]), "{flags}");
                }
            });
        }
    });
}

#[test]
fn a_dry_run_says_what_ends_and_changes_nothing() {
    let table = Table::new();
    table.load(&[&table.file("a.csv", "id\n1\n2\n")], "").ok();
    let before = files_in(&table.path);
    let said = table.ddlake("delete", "--where id=1 --purge --dry-run").ok().stderr;
    assert_says(&said, &["would delete 1 row", "ends time travel to versions 0 to 1"]);
    assert_eq!(files_in(&table.path), before);
}

#[test]
fn a_busy_sink_and_a_copy_go_on_and_the_mirror_is_purged_next() {
    let (table, copy) = (Table::new(), Table::new());
    let content =
        |n: u32| format!("name,n\n{SECRET},1\n") + &(0..30).map(|id| format!("k{id},{n}\n")).collect::<String>();
    table.file("in/0.csv", content(0));
    let flags = "--follow --settle 0s --set merge_keys=name --set sequence_column=n --set checkpoint_interval=5";
    let mut sink = Running::start(&mut table.load_command(&[&input(&table)], flags));
    eventually("there is a table", || table.log_file(1).exists());
    let mut follower = Running::start(&mut copy.load_command(&[table.name()], "--follow --set write_mode=mirror"));
    eventually("it is copied", || copy.log_file(1).exists());

    let condition = format!("name = '{SECRET}'");
    let (mut purging, mut n) =
        (Running::start(&mut ddlake_command(&["delete", table.name(), "--purge", "--where", &condition])), 0);
    while !purging.has_ended() {
        n += 1;
        table.deliver(&format!("in/{n}.csv"), content(n));
        std::thread::sleep(std::time::Duration::from_millis(50));
    }
    purging.wait().ok();
    let rows = texts((0..30).map(|id| (id, n))).into_iter().map(|row| format!("k{row}")).collect::<Vec<_>>().join(" ");
    table.await_rows(&rows);
    eventually("the copy follows or stops", || follower.has_ended() || copy.rows().join(" ") == rows);
    assert!(!sink.has_ended() && !follower.has_ended(), "{}{}", sink.stderr(), follower.stderr());
    assert_eq!(traces(&table.path), [""; 0]);

    purge(&copy);
    table.deliver(&format!("in/{}.csv", n + 1), "name,n\nz,1\n");
    copy.await_rows(&format!("{rows} z|1"));
    drop((sink, follower));
    table.verify();
    copy.verify();
}

#[test]
fn a_copy_that_missed_the_delete_is_told_how_to_go_on() {
    let (table, copy) = (Table::new(), Table::new());
    table.load(&[&table.file("a.csv", format!("name\n{SECRET}\nb\n"))], "").ok();
    copy.load(&[table.name()], "--set write_mode=mirror").ok();
    purge(&table);
    copy.load(&[table.name()], "--set write_mode=mirror").refused(&["reconcile"]);
    copy.load(&[table.name()], "--set write_mode=mirror --set on_restart=reconcile").ok();
    purge(&copy);
    copy.load(&[table.name()], "--set write_mode=mirror").ok();
    assert_eq!(copy.rows(), ["b"]);
}

#[test]
fn readers_that_have_every_change_go_on_after_purges() {
    let table = Table::new();
    table.load(&[&table.file("a.csv", format!("name\n{SECRET}\nb\n"))], "").ok();
    let readers = [Table::new(), Table::new(), Table::new()];
    let query = "INSERT INTO v SELECT a.name, count(*) AS n FROM t a JOIN t b ON a.name = b.name GROUP BY 1";
    let script = readers[2].file("v.sql", format!("{query} WITH (table_path = '{}')", readers[2].name()));
    let refresh = || {
        readers[0].load(&[table.name()], "").ok();
        readers[1].load(&[table.name()], "--set write_mode=changelog").ok();
        let said = ddlake(&["sql", &script, &format!("--input=t={}", table.name())]).ok().stderr;
        assert!(!said.contains("again"), "{said}");
    };
    refresh();
    Delete::new(&table.path, format!("name = '{SECRET}'")).run().unwrap();
    refresh();
    purge(&table);
    Delete::new(&table.path, "name = 'absent'").purge(true).run().unwrap();
    refresh();
    table.load(&[&table.file("b.csv", "name\nb\n")], "").ok();
    refresh();
    assert_eq!([readers[0].rows().join(" "), readers[2].rows().join(" ")], ["b b", "b|4"]);
    assert_eq!(readers[1].rows().len(), 4);
}

#[test]
fn a_reader_notices_a_restored_backup_whose_versions_a_purge_has_removed() {
    let (table, copy) = (Table::new(), Table::new());
    table.load(&[&table.file("a.csv", format!("name\n{SECRET}\nb\n"))], "").ok();
    let backup = table.scratch.path().join("backup");
    Running::start(std::process::Command::new("cp").arg("-a").args([&table.path, &backup])).wait().ok();
    table.load(&[&table.file("b.csv", "name\nlost\n")], "").ok();
    copy.load(&[table.name()], "--set write_mode=mirror").ok();
    std::fs::remove_dir_all(&table.path).and_then(|()| std::fs::rename(backup, &table.path)).unwrap();
    purge(&table);
    copy.load(&[table.name()], "--set write_mode=mirror").refused(&["restored", "reconcile"]);
}

#[test]
fn data_files_of_any_name_go() {
    let table = Table::new();
    table.load(&[&table.file("a.csv", format!("name\n{SECRET}\nb\n"))], "--workers 1").ok();
    let mut add = table.live_files().remove(0);
    let data = std::fs::read(table.path.join(add["path"].as_str().unwrap())).unwrap();
    table.file("table/rows", &data);
    add["path"] = "rows".into();
    table.commit(&[serde_json::json!({"add": add})]);
    // These are what a crashed Trino and a crashed Spark leave.
    table.file("table/20270102_031500_00007_a1b2c_0b0e5bb8-3c2f-4f0c-9d57-0d5c1e1f6a11", &data);
    table.file("table/x7/part-00000-c000.snappy.parquet", &data);
    let notes = table.file("table/notes", "");
    table.age(48);
    purge(&table);
    assert_eq!(table.rows(), ["b", "b"]);
    assert!(Path::new(&notes).exists());
}

#[test]
fn one_purge_erases_earlier_deletes_from_abandoned_files_and_spares_the_users_own() {
    let table = Table::new();
    table.load(&[&table.file("a.csv", format!("name\n{SECRET}\nb\n"))], "--workers 1").ok();
    let data = std::fs::read(table.path.join(table.live_files()[0]["path"].as_str().unwrap())).unwrap();
    table.file("table/part-00000-c000.snappy.parquet", &data);
    table.file("table/name=a-secret/.part-1.parquet.crc", "");
    let own = table.file("table/_exports/all.parquet", &data);
    table.age(48);
    table.file("table/part-0b0e5bb8-3c2f-4f0c-9d57-0d5c1e1f6a11.parquet", &data);
    Delete::new(&table.path, format!("name = '{SECRET}'")).run().unwrap();
    std::thread::sleep(std::time::Duration::from_millis(20));
    assert_refused(Delete::new(&table.path, "name = 'b'").purge(true).run(), ErrorKind::Conflict, &["_exports/all"]);
    assert_eq!(traces(&table.path), [own]);
}

#[test]
fn files_that_no_commit_names_go_too_unless_another_program_may_be_writing_them() {
    let table = Table::new();
    table.load(&[&table.file("a.csv", format!("name\n{SECRET}\nb\n"))], "--workers 1").ok();
    let data = table.path.join(table.live_files()[0]["path"].as_str().unwrap());
    let (ours, foreign) = ("part-0b0e5bb8-3c2f-4f0c-9d57-0d5c1e1f6a11.parquet", "part-00000-c000.snappy.parquet");
    [ours, foreign].iter().for_each(|name| _ = std::fs::copy(&data, table.path.join(name)).unwrap());
    let condition = format!("name = '{SECRET}'");
    ddlake(&["delete", table.name(), "--purge", "--where", &condition]).refused(&[foreign, "purge again"]);
    assert_eq!(traces(&table.path), [table.path.join(foreign).display().to_string()]);
    table.age(48);
    purge(&table);
    assert_eq!(table.rows(), ["b"]);
}

#[test]
fn a_views_stored_state_remains_until_it_is_rebuilt() {
    let (table, view) = (Table::new(), Table::new());
    table.load(&[&table.file("a.csv", format!("name\n{SECRET}\nb\n"))], "").ok();
    let query =
        format!("INSERT INTO v SELECT name, count(*) AS n FROM t GROUP BY name WITH (table_path = '{}')", view.name());
    let refresh = || ddlake(&["sql", &view.file("v.sql", &query), &format!("--input=t={}", table.name())]).ok();
    refresh();
    Delete::new(&table.path, format!("name = '{SECRET}'")).run().unwrap();
    refresh();
    let condition = format!("name = '{SECRET}'");
    assert_says(&ddlake(&["delete", view.name(), "--purge", "--where", &condition]).ok().stderr, &["the stored state"]);
    assert!(traces(&view.path).iter().all(|path| path.contains("/state/")), "{:?}", traces(&view.path));
    table.load(&[&table.file("b.csv", "name\nb\n")], "").ok();
    refresh();
    assert_eq!(view.rows(), ["b|2"]);
    ddlake(&["sql", &view.file("v.sql", &query), &format!("--input=t={}", table.name()), "--set=on_restart=reconcile"])
        .ok();
    purge(&view);
    refresh();
    assert_eq!(view.rows(), ["b|2"]);
}
