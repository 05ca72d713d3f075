//! Writes to copies of the tables that Spark made for the Delta project's own tests.

use crate::support::*;

#[test]
#[ignore = "needs SHARED_DIR"]
fn every_golden_table_takes_inserts_deletes_and_maintenance() {
    let scratch = Table::new();
    for folders in unpack(&scratch, "golden", 44).chunks(11) {
        let arguments: Vec<_> =
            [ddlake_path()].into_iter().chain(folders.iter().map(|folder| folder.to_str().unwrap())).collect();
        python("import golden\nfor folder in sys.argv[2:]: golden.check(sys.argv[1], folder)", &arguments);
    }
}

#[test]
#[ignore = "needs SHARED_DIR"]
fn a_table_with_column_mapping_gains_columns_and_a_change_feed() {
    let scratch = Table::new();
    for folder in unpack(&scratch, "golden", 44).iter().filter(|folder| {
        ["dv-with-columnmapping", "table-with-columnmapping-mode-name", "data-reader-timestamp_ntz-id-mode"]
            .iter()
            .any(|name| folder.ends_with(name))
    }) {
        python("import golden; golden.evolve(*sys.argv[1:])", &[ddlake_path(), folder.to_str().unwrap()]);
    }
}

#[test]
#[ignore = "needs SHARED_DIR"]
fn log_cleanup_keeps_the_sidecars_of_the_checkpoint_that_it_keeps() {
    let scratch = Table::new();
    let folder =
        unpack(&scratch, "golden", 44).into_iter().find(|folder| folder.ends_with("v2-checkpoint-parquet")).unwrap();
    let table = Table { path: folder.join("delta"), ..scratch };
    let (rows, sidecars) = (table.rows(), || {
        files_in(&table.path)
            .iter()
            .filter(|path| {
                path.to_str().unwrap().ends_with(".parquet") && path.parent().unwrap().ends_with("_sidecars")
            })
            .count()
    });
    table.age(40 * 24);
    assert!(!Vacuum::new(&table.path).run().unwrap().log_paths.is_empty() && sidecars() > 0);
    assert_eq!(table.rows(), rows);
    table.load(&[&table.file("a.csv", "id\n77\n")], "--set checkpoint_interval=1").ok();
    table.age(40 * 24);
    Vacuum::new(&table.path).run().unwrap();
    assert_eq!((sidecars(), table.rows().len()), (0, rows.len() + 1));
}

#[test]
#[ignore = "needs SHARED_DIR"]
fn the_readers_page_says_who_reads_what() {
    let (scratch, [widened, fed]) = (Table::new(), [(); 2].map(|()| Table::new()));
    let options =
        widened.pairs(WriteMode::Append).schema_evolution(true).table_property("delta.enableTypeWidening", "true");
    run(&options, 1, [Update((1i32, "a".to_string()), 0, 1)]).unwrap();
    run(&options.checkpoint_interval(1), 1, [put(1 << 40, "b", 1)]).unwrap();
    run(&fed.pairs(WriteMode::Upsert).change_data_feed(true), 1, epochs_of(0..2, "a", |epoch| epoch..2)).unwrap();
    let mut cases = vec![(widened.path.clone(), "DuckDB"), (fed.path.clone(), "DuckDB Polars deltalake")];
    for folder in unpack(&scratch, "golden", 44) {
        let is_special =
            ["table-with-columnmapping-mode-name", "v2-checkpoint-parquet"].iter().any(|name| folder.ends_with(name));
        cases.extend(is_special.then(|| (folder.join("delta"), "DuckDB deltalake")));
    }
    let code = "
def reads(read):
    try:
        return len(read(sys.argv[1], None, 'true')) > 1
    except Exception:
        return False
assert (found := [name for name, read in READERS.items() if reads(read)]) == sys.argv[2].split(), (sys.argv, found)";
    cases.iter().for_each(|(table, readers)| python(code, &[table.to_str().unwrap(), readers]));
}

#[test]
#[ignore = "needs SHARED_DIR"]
fn each_of_sparks_tables_is_read_and_rewritten_as_spark_reads_it_or_refused() {
    let scratch = Table::new();
    extract(&scratch, "data/spark-tables.tar.gz");
    let folder = scratch.scratch.path().join("spark-tables");
    python(
        "import spark_tables; assert spark_tables.check_all(*sys.argv[1:]) == 21",
        &[ddlake_path(), folder.to_str().unwrap()],
    );
}
