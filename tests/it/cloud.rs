//! Real S3 and Azure servers and a mock of GCS, on loopback, behind a proxy that drops replies and answers 429 and 503.

use std::collections::BTreeMap;
use std::process::Command;

use serde_json::{Value, json};

use crate::support::*;

const SECRET: &str = "test-secret-key";

struct Store {
    server: Option<Running>,
    scheme: &'static str,
    direct: String,
    unreliable: String,
}

impl Store {
    fn start(scheme: &'static str, variable: &str) -> Self {
        let program = needed(variable);
        let mut server = Running::start(python_command().args(["-m", "stores", scheme, &program]));
        eventually("the store is up", || server.stdout().ends_with('\n') || server.has_ended());
        let Ok([direct, unreliable]) = serde_json::from_str::<[String; 2]>(&server.stdout()) else {
            panic!("{:?}", server.wait())
        };
        Self { server: Some(server), scheme, direct, unreliable }
    }

    fn url(&self, table: &str) -> String {
        format!("{}://lake/{table}", self.scheme)
    }

    /// An endpoint and static keys, so that nothing looks for other credentials.
    fn options(&self, endpoint: &str) -> BTreeMap<&'static str, String> {
        let s3 = [("aws_endpoint", endpoint), ("aws_access_key_id", "test-key-id"), ("aws_secret_access_key", SECRET)];
        let account = json!({"gcs_base_url": endpoint, "disable_oauth": true, "client_email": "", "private_key": "", "private_key_id": ""}).to_string();
        let options = match self.scheme {
            "s3" => [&s3[..], &[("aws_allow_http", "true"), ("aws_region", "us-east-1")]].concat(),
            "az" => vec![("azure_storage_use_emulator", "true")],
            _ => vec![("google_service_account_key", &*account), ("allow_http", "true")],
        };
        options.into_iter().map(|(key, value)| (key, value.to_owned())).collect()
    }

    fn ddlake(&self, endpoint: &str, arguments: &str) -> Command {
        let mut command = ddlake_command(&arguments.split_whitespace().take(1).collect::<Vec<_>>());
        self.options(endpoint).iter().for_each(|(key, value)| _ = command.arg(format!("--set=storage.{key}={value}")));
        command.args(arguments.split_whitespace().skip(1)).env("AZURITE_BLOB_STORAGE_URL", endpoint);
        command
    }

    fn load(&self, file: &str, table: &str, flags: &str) -> Running {
        Running::start(&mut self.ddlake(&self.unreliable, &format!("load {file} --table {} {flags}", self.url(table))))
    }

    fn history(&self, table: &str) -> String {
        Running::start(&mut self.ddlake(&self.direct, &format!("history {} --json", self.url(table)))).wait().stdout
    }

    /// Fails unless Python `deltalake` reads the rows of a DuckDB query.
    #[track_caller]
    fn assert_holds(&self, table: &str, query: &str) {
        let code = "
import json, os
os.environ['AZURITE_BLOB_STORAGE_URL'] = sys.argv[4]
rows = pa.table(DeltaTable(sys.argv[1], storage_options=json.loads(sys.argv[2])).scan().read_all())
assert_same(rows, duck().sql(sys.argv[3]).to_arrow_table(), sys.argv[1])";
        python(
            code,
            &[&self.url(table), &serde_json::to_string(&self.options(&self.direct)).unwrap(), query, &self.direct],
        );
    }

    /// What happened in the proxy.
    fn stop(&mut self) -> Option<Value> {
        self.server.take()?.wait().stdout.lines().last()?.parse().ok()
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        self.stop();
    }
}

fn behaves_as_a_local_table(mut store: Store) {
    let scratch = Table::new();
    // Upserts and deletes with a sequence, through kills, checkpoints and changing workers.
    let line = |n: i64| {
        format!(
            "{},{},{},{n},{}\n",
            n / 1000,
            n * 7 % 3001,
            ["a b", "50%/é"][n as usize % 2],
            if n % 5 == 0 { -1 } else { 1 }
        )
    };
    let file = scratch.file("changes.csv", format!("t,k,p,s,d\n{}", (0..40_000).map(line).collect::<String>()));
    let flags = "--epoch-column t --diff-column d --set merge_keys=k --set sequence_column=s --set partition_columns=p \
        --set checkpoint_interval=7";
    for (workers, versions) in [(3, 6), (1, 15)] {
        let mut load = store.load(&file, "a%20b/upserts", &format!("{flags} --workers {workers}"));
        eventually("it has begun", || store.history("a%20b/upserts").lines().count() > versions || load.has_ended());
    }
    store.load(&file, "a%20b/upserts", &format!("{flags} --workers 2")).wait().ok();
    let last = format!("SELECT DISTINCT ON (k) * FROM '{file}' ORDER BY k, s DESC");
    store.assert_holds("a%20b/upserts", &format!("SELECT k, p, s FROM ({last}) WHERE d > 0"));
    assert_eq!(store.history("a%20b/upserts").matches("UPSERT").count(), 40);

    // The source and maintenance, through the same proxy.
    let run = |arguments: String| Running::start(&mut store.ddlake(&store.unreliable, &arguments)).wait().ok().stdout;
    let upserts = store.url("a%20b/upserts");
    let sorted = |rows: String| {
        let mut rows: Vec<_> = rows.lines().map(str::to_owned).collect();
        rows.sort();
        rows
    };
    let rows = sorted(run(format!("read {upserts} --format csv")));
    let changes = run(format!("changes {upserts} --from 0 --format csv"));
    assert_eq!(
        changes.lines().filter_map(|line| line.split(',').nth(1)?.parse::<i64>().ok()).sum::<i64>(),
        rows.len() as i64 - 1
    );
    ["optimize", "vacuum", "verify"].iter().for_each(|command| _ = run(format!("{command} {upserts}")));
    assert_eq!(sorted(run(format!("read {upserts} --format csv"))), rows);
    let options = store.options(&store.unreliable);
    let of_source: String = options.iter().map(|(key, value)| format!("--set=source.storage.{key}={value} ")).collect();
    store.load(&upserts, "copy", &format!("{of_source} --workers 2")).wait().ok();
    store.assert_holds("copy", &format!("SELECT k, p, s FROM ({last}) WHERE d > 0"));

    // A view whose only copy of its input is its stored state, in a table that has backup copies of it.
    let view = format!("WITH (table_path = '{}', deletion_vectors = false)", store.url("view"));
    let script = scratch.file("view.sql", format!("INSERT INTO v SELECT k, count(*) AS n FROM s GROUP BY k {view}"));
    for workers in 1..=3 {
        let file = scratch.file(
            &format!("{workers}.csv"),
            format!("k\n{}", (0..20_000 * workers).map(|k| format!("{k}\n")).collect::<String>()),
        );
        run(format!("sql {script} --input s={file} --workers {workers} --on-duplicate load --on-changed add"));
        run(format!("vacuum {} --retain 0s --force", store.url("view")));
    }
    store.assert_holds("view", "SELECT k, 3 - k // 20000 AS n FROM range(60000) t(k)");
    run(format!("verify {}", store.url("view")));

    // Appenders that race to create a table, and for its versions.
    let appenders = [0, 1, 2].map(|nth| {
        let lines: String = (0..10).map(|epoch| format!("{epoch},{}\n", 10 * nth + epoch)).collect();
        store.load(
            &scratch.file(&format!("{nth}.csv"), format!("t,k\n{lines}")),
            "shared",
            &format!("--epoch-column t --set app_id={nth}"),
        )
    });
    appenders.into_iter().for_each(|appender| drop(appender.wait().ok()));
    store.assert_holds("shared", "SELECT range AS k FROM range(30)");

    // A file large enough to go in parts.
    let file = scratch
        .file("large.csv", format!("k,v\n{}", (0..30_000).map(|n| format!("{n},x{n:0999}\n")).collect::<String>()));
    store.load(&file, "large", "--set compression=none").wait().ok();
    store.assert_holds("large", &format!("FROM '{file}'"));

    // Input files in the store: by a pattern, by their folder and by their own URL.
    let part = scratch.file("part.csv", "k,p\n1,x\n");
    (0..2).for_each(|_| {
        _ = store.load(&part, "parts", "--set partition_columns=p --set write_mode=overwrite").wait().ok()
    });
    let replaced = run(format!("vacuum {} --retain 0s --force --dry-run", store.url("parts")));
    let replaced = replaced.lines().find(|path| path.ends_with(".parquet")).unwrap();
    for (input, table, rows) in [
        ("large/part-*.parquet", "by-pattern", format!("FROM '{file}'")),
        ("parts/p=x", "by-folder", "SELECT 1 AS k, 'x' AS p FROM range(2)".into()),
        (&format!("parts/{replaced}"), "by-url", "SELECT 1 AS k, 'x' AS p".into()),
    ] {
        store.load(&store.url(input), table, "").wait().ok();
        assert_says(&store.load(&store.url(input), table, "").wait().ok().stderr, &["nothing new"]);
        store.assert_holds(table, &rows);
    }
    assert_says(
        &store.load(&store.url("parts/p=x"), "by-url", "").wait().ok().stderr,
        &["already loaded", "1 row of 1 file"],
    );
    store.load(&store.url("nothing.csv"), "by-url", "").wait().refused(&["no file is at"]);

    // Wrong credentials are not retried, and not shown. The mock has none.
    for (_, key) in [("s3", "aws_secret_access_key"), ("az", "azure_storage_account_key")]
        .iter()
        .filter(|key| key.0 == store.scheme)
    {
        let (table, wrong) = (store.url("large"), "d3Jvbmcta2V5");
        let load = format!("load {file} --table {table} --set storage.{key}={wrong}");
        let refused = Running::start(&mut store.ddlake(&store.direct, &load)).wait().refused(&["credentials"]);
        assert!(![wrong, "retrying"].iter().any(|word| refused.stderr.contains(word)), "{}", refused.stderr);
    }
    store.load(&file, "large", "--set storage.regoin=eu").wait().refused(&["`storage.regoin`"]);

    let seen = store.stop().unwrap();
    for fate in ["429", "503", "reply dropped", "commit reply dropped", "commit done, then 503", "part"] {
        assert!(seen[fate].as_u64() > Some(0), "the proxy never saw {fate}: {seen}");
    }
}

#[test]
#[ignore = "needs DDLAKE_WEED"]
fn s3_behaves_as_a_local_table_through_an_unreliable_proxy() {
    behaves_as_a_local_table(Store::start("s3", "DDLAKE_WEED"));
}

#[test]
#[ignore = "needs DDLAKE_AZURITE"]
fn azure_behaves_as_a_local_table_through_an_unreliable_proxy() {
    behaves_as_a_local_table(Store::start("az", "DDLAKE_AZURITE"));
}

#[test]
fn a_mock_of_gcs_behaves_as_a_local_table_through_an_unreliable_proxy() {
    behaves_as_a_local_table(Store::start("gs", "DDLAKE_PYTHON"));
}
