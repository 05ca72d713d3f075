//! Real processes over TCP: kills, rescaling, and peers that are lost.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rand::prelude::*;

use crate::support::*;

fn start_topic(lake: &Table, records: u64, processes: usize, workers: usize) -> Vec<Running> {
    let hosts = hostfile(lake, processes);
    let arguments = |process| format!("{records} -w {workers} -n {processes} -p {process} -h {hosts}");
    (0..processes)
        .map(|process| Running::start(example("topic").arg(lake.name()).args(arguments(process).split(' '))))
        .collect()
}

/// Kills the example at random moments, and gives the number of kills that fell between its sinks' commits.
fn kill_and_restart(kills: u64, rng: &mut StdRng) -> usize {
    let (lake, mut between) = (Table::new(), 0);
    let frontier = |name: &str| History::read(lake.path.join(name)).ok().and_then(|history| history.frontier());
    for _ in 0..kills {
        let mut processes = start_topic(&lake, u64::MAX, rng.random_range(1..=3), rng.random_range(1..=2));
        // Some die while they start, and the rest at work.
        let at_work = rng.random_bool(0.75);
        let before = frontier("payments");
        eventually("it commits", || !at_work || frontier("payments") > before);
        // Beside the sinks' own compactions, a command that is killed at about the same moment.
        let (command, flags) = *[
            ("optimize", "--zorder account"),
            ("optimize", "--set compression=zstd"),
            ("vacuum", "--retain 1s --force"),
        ]
        .choose(rng)
        .unwrap();
        let _command = Running::start(
            ddlake_command(&[command])
                .arg(lake.path.join(["payments", "latest", "totals"].choose(rng).unwrap()))
                .args(flags.split(' ')),
        );
        std::thread::sleep(Duration::from_millis(rng.random_range(0..if at_work { 300 } else { 60 })));
        drop(processes.swap_remove(rng.random_range(0..processes.len())));
        for survivor in processes.into_iter().filter(|_| at_work) {
            survivor.wait().refused(&["Aborted"]);
        }
        between += usize::from(frontier("payments") != frontier("latest"));
    }
    // No epoch takes more than 200 records of a partition.
    let each =
        (["payments", "latest", "totals"].map(frontier).into_iter().flatten().max().unwrap_or(0) as u64 + 10) * 200;
    start_topic(&lake, 6 * each, 2, 2).into_iter().for_each(|process| drop(process.wait().ok()));
    for name in ["payments", "latest", "totals"] {
        let table = lake.path.join(name);
        assert!(
            History::read(&table)
                .unwrap()
                .versions()
                .iter()
                .any(|version| version.operation.as_deref() == Some("OPTIMIZE"))
        );
        Vacuum::new(&table).retain(Duration::ZERO).force(true).run().unwrap();
        assert_eq!(Verify::new(&table).run().unwrap().problems, [""; 0]);
    }
    let code = "
every = f'''SELECT (n * 7919 % 1000) * 6 + part AS account, part, n AS position, n * 31 % 10000 AS cents
    FROM range({sys.argv[2]}) t(n), range(6) u(part)'''
assert_reads(sys.argv[1] + '/payments', every)
assert_reads(sys.argv[1] + '/latest', f'SELECT DISTINCT ON (account) * FROM ({every}) ORDER BY account, position DESC')
assert_reads(sys.argv[1] + '/totals', f'SELECT account, count(*) AS payments, sum(cents)::BIGINT AS cents FROM ({every}) GROUP BY 1')";
    python(code, &[lake.name(), &each.to_string()]);
    check_table(&lake.path.join("latest"));
    between
}

#[test]
fn no_row_is_lost_or_repeated_when_processes_are_killed_and_rescaled() {
    let kills = std::env::var("KILLS").map_or(20, |kills| kills.parse().unwrap());
    let mut rng = StdRng::seed_from_u64(kills);
    let between: usize = (0..kills / 10).map(|_| kill_and_restart(10, &mut rng)).sum();
    assert!(between > 0, "no kill fell between the two sinks' commits");
}

fn start_load(table: &Table, file: &str, flags: [&str; 2]) -> [Running; 2] {
    let cluster = format!("--processes 2 --hostfile {} --peer-timeout 3s", hostfile(table, 2));
    [0, 1].map(|nth| {
        Running::start(&mut table.load_command(&[file], &format!("{cluster} --process {nth} {}", flags[nth])))
    })
}

#[test]
fn a_load_stops_when_a_peer_dies_or_freezes_and_then_goes_on() {
    let table = Table::new();
    let lines: String = (0..400_000).map(|row| format!("{},{},{row}\n", row / 1000, row % 2500)).collect();
    let (file, flags) = (
        table.file("a.csv", format!("t,k,v\n{lines}")),
        "--epoch-column t --set merge_keys=k --set memory_limit=2MiB --workers 2",
    );
    for (signal, victim, cause) in [("KILL", 1, "has stopped"), ("STOP", 0, "was silent for 3s"), ("STOP", 1, "silent")]
    {
        let version = 3 + History::read(&table.path).map_or(0, |history| history.versions().len() as u64);
        let mut processes = Vec::from(start_load(&table, &file, [flags; 2]));
        eventually("it has begun", || table.log_file(version).exists());
        processes[victim].signal(signal);
        processes.remove(1 - victim).wait().refused(&[&format!("process {victim}"), cause]);
    }
    start_load(&table, &file, [flags; 2]).into_iter().for_each(|process| drop(process.wait().ok()));
    table.python("assert_reads(table, 'SELECT range % 2500 AS k, range AS v FROM range(397500, 400000)')");
}

#[test]
fn processes_that_disagree_or_never_come_claim_nothing() {
    let table = Table::new();
    let file = table.file("a.csv", "k,v\n1,a\n");
    for (flags, cause) in [
        (["--set compression=zstd", ""], "`compression`"),
        (["--workers 2", "--workers 3"], "start them all alike"),
        (["--diff-column k", ""], "the same arguments"),
        (["--epoch-column t", "--epoch-column t"], "no column \"t\""),
    ] {
        start_load(&table, &file, flags).into_iter().for_each(|process| drop(process.wait().refused(&[cause])));
    }
    for process in 0..2 {
        let alone =
            format!("--processes 2 --process {process} --peer-timeout 200ms --hostfile {}", hostfile(&table, 2));
        table.load(&[&file], &alone).refused(&["did not join within 200ms"]);
    }
    assert!(!table.exists());
}

#[test]
fn one_path_that_is_two_folders_is_refused_before_any_row_is_committed() {
    let machines = [Table::new(), Table::new()];
    let file = machines[0].file("a.csv", format!("k\n{}", (0..100).map(|key| format!("{key}\n")).collect::<String>()));
    let hosts = hostfile(&machines[0], 2);
    let processes = [0, 1].map(|nth| {
        let arguments = format!("load {file} --table table --processes 2 --process {nth} --hostfile {hosts}");
        Running::start(
            ddlake_command(&arguments.split(' ').collect::<Vec<_>>()).current_dir(machines[nth].scratch.path()),
        )
    });
    processes.into_iter().for_each(|process| drop(process.wait().refused(&["worker 1 does not find the table"])));
    assert!(machines[0].version() == 0 && !machines[1].path.exists());
}

#[test]
fn a_busy_worker_is_not_taken_for_a_lost_one_and_schemas_are_compared() {
    let cluster = |second_name: &'static str| {
        let table = Table::new();
        let hosts = std::fs::read_to_string(hostfile(&table, 2)).unwrap();
        let processes = [0, 1].map(|process| {
            let options = table.pairs(WriteMode::Mirror).column_names(["k", ["v", second_name][process]]);
            let cluster = Cluster::new(1).processes(hosts.lines(), process).peer_timeout(Duration::from_secs(2));
            std::thread::spawn(move || {
                cluster.run(move |worker| {
                    let (mut input, sink) = build(worker, &options);
                    sink.resume_epoch(worker)?;
                    std::thread::sleep(Duration::from_secs(3 * process as u64));
                    (0..50).for_each(|key| input.insert(pair(key, "a")));
                    drop(input);
                    sink.finish(worker).map(|summary| summary.rows_added)
                })
            })
        });
        processes.map(|process| process.join().unwrap())
    };
    assert_eq!(cluster("v"), [Ok(vec![100]), Ok(vec![100])]);
    cluster("w").into_iter().for_each(|result| assert_refused(result, ErrorKind::Options, &["disagree on the schema"]));
}

const SECRET: &str = "DDLAKE_CLUSTER_SECRET";

/// Relays one connection to `address`, and gives its own address and what has passed through it in either direction.
fn relay(address: String) -> (String, Arc<Mutex<Vec<u8>>>) {
    let (listener, seen) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::<Mutex<Vec<u8>>>::default());
    let relayed = (listener.local_addr().unwrap().to_string(), seen.clone());
    std::thread::spawn(move || {
        let (near, mut far) = (listener.accept().unwrap().0, None);
        eventually("the process listens", || {
            far = TcpStream::connect(&address).ok();
            far.is_some()
        });
        let far = far.unwrap();
        for (mut from, mut to) in [(near.try_clone().unwrap(), far.try_clone().unwrap()), (far, near)] {
            let seen = seen.clone();
            std::thread::spawn(move || {
                let mut bytes = [0; 4096];
                while let Ok(count @ 1..) = from.read(&mut bytes) {
                    seen.lock().unwrap().extend(&bytes[..count]);
                    _ = to.write_all(&bytes[..count]);
                }
            });
        }
    });
    relayed
}

#[test]
fn with_a_secret_no_row_crosses_the_network_in_the_clear() {
    for secret in ["", "sixteen or more characters"] {
        let table = Table::new();
        let rows: String = (0..50_000).map(|key| format!("{key},confidential\n")).collect();
        let (file, hosts) = (table.file("a.csv", format!("k,v\n{rows}")), hostfile(&table, 2));
        let addresses = std::fs::read_to_string(&hosts).unwrap();
        let (first, second) = addresses.split_once('\n').unwrap();
        let (relayed, seen) = relay(first.into());
        let processes = [(0, hosts), (1, table.file("relayed", format!("{relayed}\n{second}")))].map(|(nth, hosts)| {
            let flags = format!("--set merge_keys=k --processes 2 --process {nth} --hostfile {hosts}");
            Running::start(table.load_command(&[&file], &flags).env(SECRET, secret))
        });
        processes.into_iter().for_each(|process| drop(process.wait().ok()));
        let seen = seen.lock().unwrap();
        assert!(table.rows().len() == 50_000 && seen.len() > 500_000);
        assert_eq!(seen.windows(12).any(|text| text == b"confidential"), secret.is_empty());
    }
}

#[test]
fn a_process_without_the_secret_does_not_join() {
    let table = Table::new();
    let (file, secret) = (table.file("a.csv", "k\n1\n"), "sixteen or more characters");
    for (secrets, causes) in [
        ([secret, "some other long secret"], ["the same secret", "another secret"]),
        ([secret, ""], ["the same secret"; 2]),
        (["", secret], ["the same secret"; 2]),
        (["short"; 2], ["fewer than 16"; 2]),
    ] {
        let cluster = format!("--processes 2 --hostfile {} --peer-timeout 3s", hostfile(&table, 2));
        let processes = [0, 1].map(|nth| {
            Running::start(
                table.load_command(&[&file], &format!("{cluster} --process {nth}")).env(SECRET, secrets[nth]),
            )
        });
        for (process, cause) in processes.into_iter().zip(causes) {
            assert!(!process.wait().refused(&[cause]).stderr.contains(secret));
        }
    }
    assert!(!table.path.exists() && !format!("{:?}", Cluster::new(1).secret(secret)).contains(secret));
}

#[test]
#[ignore = "needs DDLAKE_UNSHARE"]
fn hosts_that_lose_their_network_all_stop_and_the_restart_is_exact() {
    scenario("hosts", "DDLAKE_UNSHARE");
}

#[test]
#[ignore = "needs DDLAKE_STRACE"]
fn a_loss_of_power_loses_no_commit_and_damages_nothing() {
    scenario("power_loss", "DDLAKE_STRACE");
}
