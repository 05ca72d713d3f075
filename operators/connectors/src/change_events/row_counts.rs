//! Counts the copies of each row that change events have given a query with state.
//!
//! Such a query would apply a retraction unchecked, and a before-image may hold only the key. The counts are part of the
//! query's stored state, since the files that gave the rows may be gone. They cover only the columns that it reads, so
//! that the others may change their types.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::time::Duration;

use arrow::array::RecordBatch;
use differential_dataflow::AsCollection;
use differential_deltalake_core::error::{Result, bail};
use differential_deltalake_core::row::fingerprint::{Fingerprint, Fingerprinter, Zeros};
use differential_deltalake_core::row::schema::ByName;
use differential_deltalake_dataflow::Persist;
use differential_deltalake_formats::FileRows;
use timely::container::CapacityContainerBuilder;
use timely::dataflow::channels::pact::Pipeline;
use timely::dataflow::operators::{Concatenate, Exchange, Inspect, Operator, Probe};
use timely::dataflow::{ProbeHandle, Scope};

use crate::input_writer::JobContext;
use crate::query::Batches;

const REMEDY: &str = "a query with state needs every event and whole before-images; load the events into a table with \
                      `merge_keys`, and use that as the input";

/// By input and row.
type Counts = HashMap<(usize, Fingerprint), i64>;

/// The counts on worker 0, which reads all files of a query that has events.
#[derive(Default)]
pub struct RowCounts {
    counts: Counts,
    /// By input, the columns that the query reads.
    columns: Vec<Vec<String>>,
    /// The stored counts as they arrive, until they are taken.
    arriving: Rc<RefCell<Option<Counts>>>,
    /// Says when all have arrived.
    probe: ProbeHandle<u64>,
}

fn fingerprints(rows: &RecordBatch, columns: &[String]) -> Vec<Fingerprint> {
    let own = ByName::new(rows.schema_ref().fields());
    let read = rows.project(&Vec::from_iter(columns.iter().filter_map(|name| own.position(name))));
    let read = read.expect("the positions are the batch's own");
    Fingerprinter::whole(&read, 0, std::iter::repeat(Zeros::Signed)).all(rows.num_rows())
}

/// Refuses a retraction in a query that keeps no counts.
pub fn check_inserts_only(rows: &FileRows) -> Result<()> {
    if rows.diffs.iter().flatten().any(|diff| *diff < 0) {
        bail!(Data, "it retracts rows of other files, and {REMEDY}");
    }
    Ok(())
}

impl RowCounts {
    pub fn new(columns: Vec<Vec<String>>) -> Self {
        Self { columns, ..Self::default() }
    }

    /// Stores the counts of the rows of `inputs`, each of which comes with its number.
    pub fn stored<'scope>(
        self,
        scope: Scope<'scope, u64>,
        inputs: impl Iterator<Item = (usize, Batches<'scope>)>,
    ) -> Self {
        let counted = inputs.map(|(nth, batches)| {
            let columns = self.columns[nth].clone();
            batches.unary::<CapacityContainerBuilder<Vec<_>>, _, _, _>(Pipeline, "RowCounts", |_, _| {
                move |input, output| {
                    input.for_each(|time, batches| {
                        let Some(capability) = time.retain_least(0) else { return };
                        for updates in batches.drain(..) {
                            let rows = fingerprints(updates.batch(), &columns).into_iter().zip(updates.diffs());
                            let rows = rows.map(|(row, diff)| ((nth, row), *capability.time(), *diff));
                            output.session(&capability).give_iterator(rows);
                        }
                    });
                }
            })
        });
        let (arriving, probe) = (Rc::new(RefCell::new(Some(Counts::new()))), ProbeHandle::new());
        let counts = arriving.clone();
        let add = move |(row, _, diff): &(_, u64, i64)| {
            if let Some(counts) = &mut *counts.borrow_mut() {
                *counts.entry(*row).or_default() += diff;
            }
        };
        scope
            .concatenate(counted)
            .as_collection()
            .persist("events")
            .inner
            .exchange(|_| 0)
            .inspect(add)
            .probe_with(&probe);
        Self { arriving, probe, ..self }
    }

    /// Waits for the stored counts. The inputs must be at `epoch`, and have had no row yet.
    pub fn restore(&mut self, epoch: u64, JobContext { worker, sink, .. }: &mut JobContext) -> Result<()> {
        while self.probe.less_than(&epoch) {
            sink.check()?;
            worker.step_or_park(Some(Duration::from_millis(20)));
        }
        self.counts = self.arriving.take().unwrap_or_default();
        Ok(())
    }

    /// Adds rows of the `nth` input, and refuses the retraction of a row that it does not have.
    pub fn add(&mut self, nth: usize, rows: &FileRows) -> Result<()> {
        for (row, fingerprint) in fingerprints(&rows.batch, &self.columns[nth]).into_iter().enumerate() {
            let count = self.counts.entry((nth, fingerprint)).or_default();
            *count += rows.diffs.as_ref().map_or(1, |diffs| diffs[row]);
            match *count {
                ..0 => bail!(Data, "line {} retracts a row that no event inserted, and {REMEDY}", rows.lines[row]),
                0 => _ = self.counts.remove(&(nth, fingerprint)),
                _ => {}
            }
        }
        Ok(())
    }
}
