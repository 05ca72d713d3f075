//! Joins a topic of orders with a database's table of customers, and keeps each city's revenue.
//!
//! `cargo run --features kafka,postgres --example enrich -- kafka://HOST:PORT/orders postgres://USER@HOST/DB LAKE`
//!
//! It follows both until its standard input ends. Kill it at any moment, and run it again.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use differential_dataflow::operators::CountTotal;
use differential_deltalake::{
    Cluster, KafkaOptions, Persist, Replicate, SinkDelta, SinkOptions, SourceDelta, SourceKafka,
};
use serde::Deserialize;

#[derive(Clone, Deserialize)]
struct Order {
    customer: i64,
    cents: isize,
}

#[derive(Clone, Deserialize)]
struct Customer {
    id: i64,
    city: String,
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [topic, database, lake] = &arguments[..] else { return Err("give a topic, a database and a folder".into()) };

    let replica = Replicate::new(database, lake).tables(["public.customers"]).start()?;
    let customers = replica.table("public.customers")?;
    let orders = KafkaOptions::new(topic)?.follow(true);
    let revenue = SinkOptions::new(format!("{lake}/revenue")).column_names(["city", "cents"]);

    let stop = Arc::new(AtomicBool::new(false));
    let is_stopped = stop.clone();
    std::thread::spawn(move || stop.store(std::io::stdin().lines().all(|_| true), Ordering::SeqCst));

    Cluster::new(2).run(move |worker| {
        let (topic, table, sink) = worker.dataflow::<u64, _, _>(|scope| {
            let (orders, topic) = scope.source_kafka::<Order>(&orders);
            let (customers, table) = scope.source_delta::<Customer>(&customers);
            let spent = orders.explode(|record| record.value.map(|order| ((order.customer, ()), order.cents)));
            let cities = customers.map(|customer| (customer.id, customer.city));
            let joined = spent.persist("spent").join(cities.persist("cities"));
            (topic, table, joined.map(|(_, ((), city))| city).count_total().sink_delta(&revenue))
        });
        while !is_stopped.load(Ordering::SeqCst) {
            sink.check()?;
            worker.step_or_park(Some(Duration::from_millis(50)));
        }
        topic.stop_following();
        table.stop_following();
        sink.finish(worker)
    })?;
    Ok(replica.check()?)
}
