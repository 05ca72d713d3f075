//! Runs' records, and the page and the webhook that rest on them.

use std::io::{BufRead, BufReader, Read, Write};
use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;

use serde_json::Value;

use crate::support::*;

#[test]
fn a_run_records_its_end_and_its_cause() {
    let table = Table::new();
    let options = table.pairs(WriteMode::Mirror).on_restart(Restart::Resume);
    run(&options, 2, [put(1, "a", 0), put(2, "a", 0)]).unwrap();
    run(&options, 2, [retract(9, "absent", 1)]).unwrap_err();
    run(&table.pairs(WriteMode::Mirror), 2, [put(3, "a", 1)]).unwrap_err();
    let own = options.clone();
    let errors = on_workers(2, move |worker| {
        let (_input, sink) = build::<Pair>(worker, &own);
        sink.resume_epoch(worker).unwrap();
        match worker.index() {
            0 => sink.wait_for(worker, 5).unwrap_err().to_string(),
            _ => (sink.abort("the topic is gone"), "the topic is gone".into()).1,
        }
    });
    assert_says(errors[0].as_ref().unwrap(), &["the topic is gone"]);
    run(&options.heartbeat(None), 1, [put(3, "a", 9)]).unwrap();
    let runs = table.runs();
    let stages: Vec<_> = runs.iter().map(|run| (run["ended"] == true, run["stage"].as_str().unwrap())).collect();
    assert_eq!(stages, [(true, "finish"), (true, "apply"), (true, "start"), (true, "input")]);
    assert!(runs[0]["error"].is_null() && runs[0]["rows_added"] == 2 && runs[0]["updates_in"] == 2);
    for (run, words) in runs[1..].iter().zip(["absent", "on_restart", "the topic is gone"]) {
        assert_says(run["error"].as_str().unwrap(), &[words]);
    }

    table.age(9 * 24);
    Vacuum::new(&table.path).run().unwrap();
    assert_eq!((table.runs().len(), table.rows().len()), (0, 3));
}

/// A monitor of one table, which reads it often.
struct Page(Running);

impl Page {
    fn of(table: &Table, flags: &[&str]) -> Self {
        Self(Running::start(
            ddlake_command(&["monitor", table.name(), "--listen=127.0.0.1:0", "--every=50ms"]).args(flags),
        ))
    }

    fn get(&self, query: &str) -> String {
        http(&self.0.address(), &format!("GET /?{query}"), "localhost")
    }

    /// The text of one column of the runs, newest first.
    fn runs(&self, column: &str) -> Vec<String> {
        let page = self.get("");
        let section = page.split("<section id=\"runs\">").nth(1).unwrap().split("</section>").next().unwrap();
        let label = format!("data-label=\"{column}\">");
        let cells = section.split(&label).skip(1).map(|rest| rest.split("</").next().unwrap());
        cells.map(|cell| cell.rsplit('>').next().unwrap().into()).collect::<Vec<_>>()
    }

    #[track_caller]
    fn await_statuses(&self, statuses: &[&str]) {
        eventually(&format!("the runs are {statuses:?}"), || self.runs("Status") == statuses);
    }
}

#[test]
fn a_failed_first_load_or_overwrite_shows_with_its_cause() {
    let table = Table::new();
    let (page, ragged) = (Page::of(&table, &[]), table.file("ragged.csv", "id,v\n1,a\n2,b,c\n3,d\n"));
    table.load(&[&ragged], "").refused(&["ragged.csv"]);
    page.await_statuses(&["failed"]);
    assert!(page.get("").contains("ragged.csv") && !page.get("").contains("cannot be read"));
    table.load(&[&table.file("good.csv", "id,v\n1,a\n")], "").ok();
    table.load(&[&ragged], "--set write_mode=overwrite").refused(&["ragged.csv"]);
    page.await_statuses(&["failed", "finished", "failed"]);
    assert_says(&page.get(""), &["data-label=\"Status\"><span class=\"badge failed\""]);
}

#[test]
fn a_run_leaves_no_record_in_a_folder_of_other_files() {
    let table = Table::new();
    table.file("table/notes.txt", "mine");
    table.load(&[&table.file("bad.csv", "id\n\"1\n")], "").refused(&[]);
    assert_eq!(files_in(&table.path).len(), 1);
}

#[test]
fn each_process_is_one_run_from_an_empty_folder_to_a_kill() {
    let (table, (url, events)) = (Table::new(), webhook());
    let folder = table.file("in/.keep", "").replace("/.keep", "");
    // Its record is not renewed while the test lasts.
    let follow = || Running::start(&mut table.load_command(&[&folder], "--follow --settle 10ms --set heartbeat=1h"));
    let first = follow();
    eventually("it has a record", || table.runs().len() == 1);
    let page = Page::of(&table, &["--webhook", &url]);
    page.await_statuses(&["waiting for data"]);
    assert!(events.recv_timeout(Duration::from_secs(2)).is_err());

    table.deliver("in/1.csv", "id\n1\n");
    table.deliver("in/2.csv", "id\n2\n3\n");
    table.await_rows("1 2 3");
    drop(first);
    eventually("it counts as the history does", || page.runs("Commits") == ["2"] && page.runs("Added") == ["3"]);

    let second = follow();
    page.await_statuses(&["running", "replaced"]);
    table.deliver("in/3.csv", "id\n4\n");
    table.await_rows("1 2 3 4");
    second.signal("INT");
    second.wait().ok();
    page.await_statuses(&["finished", "replaced"]);
    assert_eq!(page.runs("Added"), ["1", "3"]);
}

/// A webhook that fails its first request. Gives its URL, and the events that it takes.
fn webhook() -> (String, Receiver<Value>) {
    let (listener, (sender, events)) = (std::net::TcpListener::bind("127.0.0.1:0").unwrap(), channel());
    let url = format!("http://{}/s3cr3t", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for (nth, socket) in listener.incoming().enumerate() {
            let mut socket = BufReader::new(socket.unwrap());
            let head: Vec<_> =
                socket.by_ref().lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
            let length = head.iter().find_map(|line| line.strip_prefix("content-length: ")).unwrap().parse().unwrap();
            let event = serde_json::from_reader(socket.by_ref().take(length)).unwrap();
            write!(socket.get_mut(), "HTTP/1.1 {} X\r\nConnection: close\r\n\r\n", if nth == 0 { 503 } else { 204 })
                .unwrap();
            if nth > 0 && sender.send(event).is_err() {
                return;
            }
        }
    });
    (url, events)
}

#[test]
fn the_webhook_hears_once_of_each_trouble_and_of_each_recovery() {
    let (table, (url, events)) = (Table::new(), webhook());
    let options = table.pairs(WriteMode::Append).table_name("<!here>").heartbeat(Some(Duration::from_secs(2)));
    // The first failure is history by the time that the monitor begins.
    run(&options, 1, [retract(1, "a", 0)]).unwrap_err();
    run(&options, 1, [put(1, "a", 0)]).unwrap();
    run(&options, 1, [retract(2, "a", 1)]).unwrap_err();
    let flags = ["--listen=127.0.0.1:0", "--every=200ms", "--stall-after=5s", "--webhook", &url];
    let monitor = Running::start(&mut ddlake_command(&[&["monitor", table.name()], &flags[..]].concat()));
    let events = std::sync::Arc::new(std::sync::Mutex::new(events));
    let expect = move |kind: &str| {
        let event: Value = events.lock().unwrap().recv_timeout(Duration::from_secs(120)).unwrap();
        assert_eq!(event["event"], kind, "{event}");
        event
    };
    let failed = expect("failed");
    assert_eq!((&failed["table"], &failed["text"]), (&"<!here>".into(), &"&lt;!here&gt; (default): failed".into()));
    assert_says(failed["error"].as_str().unwrap(), &["k = 2"]);

    let inside = expect.clone();
    let ran = on_workers(1, move |worker| {
        let (mut input, sink) = build(worker, &options);
        input.advance_to(1);
        input.insert(pair(2, "a"));
        commit(worker, &mut input, &sink, 1)?;
        inside("recovered");
        input.insert(pair(3, "a"));
        input.advance_to(3);
        input.flush();
        eventually("the epoch closes", || worker.step() && sink.metrics().lag_epochs > 0);
        inside("stalled");
        drop(input);
        sink.finish(worker).map(drop)
    });
    assert_eq!(ran, [Ok(Ok(()))]);
    expect("recovered");

    let file = table.file("in/0.csv", "k,v\n4,a\n");
    let killed = Running::start(&mut table.load_command(&[&file], "--follow --settle 10ms --set heartbeat=2s"));
    eventually("it has a record", || table.runs().len() == 5);
    drop(killed);
    expect("lost");
    std::fs::rename(&table.path, table.scratch.path().join("away")).unwrap();
    assert_says(expect("unreadable")["error"].as_str().unwrap(), &["no Delta table"]);
    std::fs::rename(table.scratch.path().join("away"), &table.path).unwrap();
    expect("recovered");
    assert!(monitor.stderr().contains("the webhook is down") && !monitor.stderr().contains("s3cr3t"));
}

#[test]
fn the_page_is_read_only_and_private_and_passes_over_damaged_records() {
    let table = Table::new();
    run(&table.pairs(WriteMode::Append), 1, [put(1, "a", 0)]).unwrap();
    let mut extreme = table.runs()[0].clone();
    for (key, value) in
        [("started", i64::MIN), ("updated", i64::MAX), ("heartbeat_ms", i64::MAX), ("rows_added", i64::MAX)]
    {
        extreme[key] = value.into();
    }
    for (name, text) in [("0.json", "{".into()), ("1.json", resealed(extreme.to_string()))] {
        std::fs::write(table.path.join("_ddlake/runs").join(name), text).unwrap();
    }
    let monitor = Running::start(&mut ddlake_command(&["monitor", table.name(), "--listen=127.0.0.1:0"]));
    let address = monitor.address();
    let get = |request| http(&address, request, "localhost:1");
    eventually("it has read the table", || get("GET /").contains("badge finished"));
    assert_says(&get("GET /?span=-1&runs=18446744073709551615&version=x"), &["200 OK", "APPEND"]);
    assert_says(&get("GET /?span=4294967295&epoch=%3C"), &["“&lt;” is not an epoch"]);
    assert_says(&get("GET /?table=%3Cb%3E"), &["does not watch the table &lt;b&gt;"]);
    assert_says(&get("GET /?run=1"), &["Slowest commits"]);
    assert_says(&get("GET /?run=2"), &["no record of this run"]);
    assert_says(&get("DELETE /"), &["405"]);
    assert_says(&get("GET /../_delta_log"), &["404"]);
    assert_says(&http(&address, "GET /", "elsewhere.example"), &["403"]);
}

#[test]
#[ignore = "needs DDLAKE_CHROMIUM"]
fn the_page_shows_every_kind_of_run_in_chromium() {
    scenario("page", "DDLAKE_CHROMIUM");
}

#[test]
fn a_load_with_nothing_new_clears_a_failure_and_shows_while_it_follows() {
    let table = Table::new();
    let good = table.file("good.csv", "id\n1\n");
    let outline =
        || -> Vec<_> { table.runs().iter().map(|run| (run["ended"] == true, run["error"].is_null())).collect() };
    for input in [&good, &good, "missing.csv", &good, &good] {
        assert_eq!(table.load(&[input], "").code == Some(0), input == good);
    }
    assert_eq!(outline(), [(true, true), (true, false), (true, true)]);
    let follower =
        Running::start(&mut table.load_command(&[&good], "--follow --settle 10ms --metrics-addr 127.0.0.1:0"));
    let address = follower.address();
    let is_running = |line: &str| line.starts_with("ddlake_running{") && line.ends_with(" 1");
    eventually("it is recorded", || outline().last() == Some(&(false, true)));
    eventually("it is measured", || http(&address, "GET /metrics", &address).lines().any(is_running));
    assert_says(&http(&address, "GET /health", &address), &["200 OK", "\"running\""]);
    follower.signal("TERM");
    follower.wait();
    assert_eq!((&outline()[3..], table.version()), (&[(true, true)][..], 1));
}
