//! TPC-H query 3 at scale factor 1, as a dataflow, beside DuckDB computing it anew and overwriting a table.
//!
//! An order that changes goes to another customer, and all its lines get another discount. Both sides hold only the
//! columns that the query needs, with dates as days and money as whole numbers.

use std::collections::HashMap;
use std::fs::File;
use std::path::Path;
use std::sync::Barrier;

use arrow::datatypes::FieldRef;
use differential_dataflow::VecCollection;
use differential_dataflow::input::Input;
use differential_dataflow::operators::CountTotal;
use differential_dataflow::operators::arrange::arrangement::arrange_core;
use differential_dataflow::trace::implementations::{KeyBatcher, KeySpine};
use differential_deltalake::{Cluster, SinkDelta, SinkOptions};
use parquet::arrow::ArrowWriter;
use rand::prelude::*;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_arrow::schema::{SchemaLike, TracingOptions};
use timely::dataflow::ProbeHandle;
use timely::dataflow::channels::pact::Pipeline;
use tpchgen::distribution::Distributions;
use tpchgen::generators::{CustomerGenerator, LineItemGenerator, OrderGenerator};
use tpchgen::text::TextPool;

use crate::Bound::AtLeast;
use crate::common::{Failure, median};
use crate::processes::{Measured, Task, peer};
use crate::stream::{joined, now, scratch};
use crate::{Report, WORKERS};

const EPOCHS: usize = 200;
const CHANGES: usize = 1000;
const ROUNDS: usize = 3;

/// 15 March 1995.
const DAY: i32 = 9204;

/// Key and market segment.
type Customer = (i64, String);

/// Key, customer, date and shipping priority.
type Order = (i64, i64, i32, i32);

/// Order, price in cents, discount in percent, and shipping date.
type Line = (i64, i64, i64, i32);

/// For each epoch, its rows with their diffs.
type Updates<D> = Vec<Vec<(D, i64)>>;

fn generate() -> (Updates<Customer>, Updates<Order>, Updates<Line>) {
    let spread = Distributions::static_default();
    // Comments are not used, so a small pool of text will do.
    let text = TextPool::new(1 << 20, spread);
    let customers = CustomerGenerator::new_with_distributions_and_text_pool(1.0, 1, 1, spread, &text);
    let customers: Vec<_> = customers.iter().map(|c| ((c.c_custkey, c.c_mktsegment.into()), 1)).collect();
    let orders = OrderGenerator::new_with_distributions_and_text_pool(1.0, 1, 1, spread, &text);
    let orders =
        orders.iter().map(|o| ((o.o_orderkey, o.o_custkey, o.o_orderdate.to_unix_epoch(), o.o_shippriority), 1));
    let lines = LineItemGenerator::new_with_distributions_and_text_pool(1.0, 1, 1, spread, &text);
    let lines =
        lines.iter().map(|l| ((l.l_orderkey, l.l_extendedprice.0, l.l_discount.0, l.l_shipdate.to_unix_epoch()), 1));
    let (mut orders, mut lines): (Updates<Order>, Updates<Line>) = (vec![orders.collect()], vec![lines.collect()]);
    let (mut random, mut epoch_of) = (StdRng::seed_from_u64(3), HashMap::new());
    orders.resize(EPOCHS + 1, Vec::new());
    lines.resize(EPOCHS + 1, Vec::new());
    for (nth, at) in rand::seq::index::sample(&mut random, orders[0].len(), EPOCHS * CHANGES).into_iter().enumerate() {
        let (old @ (key, _, date, priority), epoch) = (orders[0][at].0, 1 + nth / CHANGES);
        orders[epoch].extend([(old, -1), ((key, random.random_range(1..=customers.len() as i64), date, priority), 1)]);
        epoch_of.insert(key, epoch);
    }
    for at in 0..lines[0].len() {
        let old @ (order, price, discount, date) = lines[0][at].0;
        if let Some(epoch) = epoch_of.get(&order) {
            lines[*epoch].extend([(old, -1), ((order, price, (discount + 1) % 11, date), 1)]);
        }
    }
    (vec![customers], orders, lines)
}

/// Order, revenue, date and priority.
fn query<'s>(
    customers: VecCollection<'s, u64, Customer>,
    orders: VecCollection<'s, u64, Order>,
    lines: VecCollection<'s, u64, Line>,
) -> VecCollection<'s, u64, (i64, i64, i32, i32)> {
    let customers = customers.flat_map(|(key, segment)| (segment == "BUILDING").then_some(key));
    // Revenue travels as the diff, so only the lines of the orders that qualify are ever summed.
    let revenues = lines
        .explode(|(order, price, discount, date)| (date > DAY).then_some((order, (price * (100 - discount)) as isize)));
    let joined = orders
        .flat_map(|(key, customer, date, priority)| (date < DAY).then_some((customer, (key, (date, priority)))))
        .semijoin(customers)
        .map(|(_, order)| order)
        .semijoin(revenues)
        .map(|order| (order, ()));
    // The join has left all of an order's updates on one worker, so they need no exchange.
    arrange_core::<_, _, _, KeySpine<_, _, _>>(joined.inner, Pipeline, "Revenues", KeyBatcher::new)
        .count_total()
        .map(|((key, (date, priority)), revenue)| (key, revenue as i64, date, priority))
}

pub fn measure(table: &Path) -> Result<Measured, Failure> {
    let options = SinkOptions::new(table).column_names(["l_orderkey", "revenue", "o_orderdate", "o_shippriority"]);
    let ((all_customers, all_orders, all_lines), together) = (generate(), Barrier::new(WORKERS));
    let runs = Cluster::new(WORKERS).run(move |worker| -> Result<_, Failure> {
        let probe = ProbeHandle::new();
        let (mut customers, mut orders, mut lines, sink) = worker.dataflow(|scope| {
            let (customers, orders, lines) = (scope.new_collection(), scope.new_collection(), scope.new_collection());
            (
                customers.0,
                orders.0,
                lines.0,
                query(customers.1, orders.1, lines.1).probe_with(&probe).sink_delta(&options),
            )
        });
        fn share<D: Clone>(updates: &[(D, i64)], worker: usize) -> impl Iterator<Item = (D, isize)> {
            let share = updates.chunks(updates.len().div_ceil(WORKERS)).nth(worker);
            share.into_iter().flatten().map(|(row, diff)| (row.clone(), *diff as isize))
        }
        share(&all_customers[0], worker.index()).for_each(|(row, diff)| customers.update(row, diff));
        let mut spans = Vec::new();
        for (epoch, (some_orders, some_lines)) in (0..).zip(all_orders.iter().zip(&all_lines)) {
            let began = now();
            share(some_orders, worker.index()).for_each(|(row, diff)| orders.update(row, diff));
            share(some_lines, worker.index()).for_each(|(row, diff)| lines.update(row, diff));
            customers.advance_to(epoch + 1);
            orders.advance_to(epoch + 1);
            lines.advance_to(epoch + 1);
            customers.flush();
            orders.flush();
            lines.flush();
            // The query has three exchanges, and to park at each takes longer than its work.
            worker.step_while(|| probe.less_equal(&epoch));
            sink.wait_for(worker, epoch)?;
            match epoch {
                0 => drop(together.wait()),
                _ => spans.push((began, now())),
            }
        }
        drop((customers, orders, lines));
        Ok((spans, sink.finish(worker)?))
    })?;
    Ok(joined(&runs.iter().map(|(spans, _)| &spans[..]).collect::<Vec<_>>(), &runs[0].1))
}

/// Writes rows of an epoch, a struct and a diff.
fn export<D: Serialize + DeserializeOwned>(path: &Path, updates: Updates<D>) -> Result<(), Failure> {
    let fields = Vec::<FieldRef>::from_type::<(u32, D, i64)>(TracingOptions::default())?;
    let rows = updates
        .into_iter()
        .zip(0u32..)
        .flat_map(|(rows, epoch)| rows.into_iter().map(move |(row, diff)| (epoch, row, diff)));
    let batch = serde_arrow::to_record_batch(&fields, &rows.collect::<Vec<_>>())?;
    let mut writer = ArrowWriter::try_new(File::create(path)?, batch.schema(), None)?;
    writer.write(&batch)?;
    Ok(writer.close().map(drop)?)
}

pub fn query_3(report: &mut Report) -> Result<(), Failure> {
    let ((folder, table), (customers, orders, lines)) = (scratch()?, generate());
    export(&folder.path().join("customer.parquet"), customers)?;
    export(&folder.path().join("orders.parquet"), orders)?;
    export(&folder.path().join("lineitem.parquet"), lines)?;
    println!("\n| The dataflow's median ms | DuckDB's mean ms |\n|---|---|");
    // A round of the dataflow lasts under a second, and a virtual machine's speed drifts.
    let round = |_| {
        let (ours, theirs) = (Task::Query3(table.clone()).run()?, peer::<Measured>("query_3", [folder.path()])?.mean());
        println!("| {:.2} | {:.1} |", ours.median() * 1e3, theirs * 1e3);
        [&table, &folder.path().join("recomputed")].into_iter().try_for_each(std::fs::remove_dir_all)?;
        Ok((theirs / ours.median(), ours))
    };
    let (ratios, runs): (Vec<_>, Vec<_>) = (0..ROUNDS).map(round).collect::<Result<_, Failure>>()?;
    println!();
    runs.iter().for_each(Measured::print_stages);
    report.target("DuckDB recomputing TPC-H query 3, over the dataflow", median(ratios), AtLeast(25.0));
    Ok(())
}
