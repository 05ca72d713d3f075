//! The public source trait, and the timely operator behind it.

use std::cell::RefCell;
use std::rc::{Rc, Weak};
use std::sync::Arc;

use differential_dataflow::{AsCollection, VecCollection};
use differential_deltalake_core::diff_batch::DiffBatch;
use differential_deltalake_core::error::{ErrorKind, Result, catch_panic, error};
use differential_deltalake_core::row::serde_rows::RowDecoder;
use differential_deltalake_delta::source::fetch::FetchedUpdates;
use differential_deltalake_delta::source::options::{SourceConfig, SourceOptions};
use serde::de::DeserializeOwned;
use timely::dataflow::operators::Capability;
use timely::dataflow::operators::generic::builder_rc::OperatorBuilder;
use timely::dataflow::{Scope, StreamVec};
use timely::worker::Worker;

use super::handle::DeltaSource;
use super::io;
use super::node::{SourceNode, SourceOutput};
use super::split_enumerator::SplitEnumerator;
use crate::cluster::failure_watch::FailureWatcher;
use crate::context::DataflowContext;
use crate::control_channel::{COORDINATOR, ControlChannel};
use crate::epoch::{Epoch, to_epoch, to_time};
use crate::sealed::Sealed;
use crate::teardown::drop_when;

/// How many rows the operator emits before it yields to the rest of the dataflow.
const ROWS_PER_ACTIVATION: usize = 8192;

/// Reads a Delta table into a dataflow.
pub trait SourceDelta<'scope, T: Epoch>: Sealed {
    /// Reads the table of `options` as a collection of serde rows. Call it on every worker.
    ///
    /// Only the columns of the row type are read. If the dataflow has sinks, the source resumes from the position that
    /// they have committed. This call never fails: the handle and those sinks return any error.
    ///
    /// ```
    /// use differential_deltalake::{Cluster, Restart, SinkDelta, SinkOptions, SourceDelta, SourceOptions};
    /// # use differential_dataflow::input::Input;
    ///
    /// # let folder = tempfile::tempdir().unwrap();
    /// # let (words, long_words) = (folder.path().join("words"), folder.path().join("long_words"));
    /// # let first = SinkOptions::new(&words).column_names(["word"]);
    /// # timely::execute_directly(move |worker| {
    /// #     worker.dataflow::<u64, _, _>(|scope| scope.new_collection_from(["a", "delta"].map(String::from)).1.sink_delta(&first)).finish(worker)
    /// # })?;
    /// let from = SourceOptions::new(words).columns(["word"]);
    /// let to = SinkOptions::new(long_words).column_names(["word"]).on_restart(Restart::Resume);
    /// let summaries = Cluster::new(2).run(move |worker| {
    ///     let sink = worker.dataflow::<u64, _, _>(|scope| {
    ///         let (words, _source) = scope.source_delta::<String>(&from);
    ///         words.filter(|word| word.len() > 3).sink_delta(&to)
    ///     });
    ///     sink.finish(worker)
    /// })?;
    /// assert_eq!(summaries[0].rows_added, 1);
    /// # Ok::<(), differential_deltalake::Error>(())
    /// ```
    fn source_delta<D: DeserializeOwned + Clone + 'static>(
        self,
        options: &SourceOptions,
    ) -> (VecCollection<'scope, T, D, isize>, DeltaSource);

    /// Like [`source_delta`](Self::source_delta), but yields Arrow batches. They gain and widen columns as the table
    /// does.
    ///
    /// [`SourceOptions::read_schema`] gives their schema for a sink.
    ///
    /// ```
    /// use differential_deltalake::{Cluster, SinkDeltaArrow, SinkOptions, SourceDelta, SourceOptions};
    ///
    #[doc = differential_deltalake_delta::sample_lake!()]
    /// let from = SourceOptions::new("lake/orders").filter("day >= 2");
    /// let (schema, to) = (from.read_schema()?, SinkOptions::new("lake/recent"));
    /// let summaries = Cluster::new(2).run(move |worker| {
    ///     let sink = worker.dataflow::<u64, _, _>(|scope| {
    ///         let (batches, _source) = scope.source_delta_arrow(&from);
    ///         batches.sink_delta_arrow(schema.clone(), &to)
    ///     });
    ///     sink.finish(worker)
    /// })?;
    /// assert_eq!(summaries[0].rows_added, 1);
    /// # Ok::<(), differential_deltalake::Error>(())
    /// ```
    fn source_delta_arrow(self, options: &SourceOptions) -> (StreamVec<'scope, T, DiffBatch>, DeltaSource);
}

impl<'scope, T: Epoch> SourceDelta<'scope, T> for Scope<'scope, T> {
    fn source_delta<D: DeserializeOwned + Clone + 'static>(
        self,
        options: &SourceOptions,
    ) -> (VecCollection<'scope, T, D, isize>, DeltaSource) {
        let options = SourceConfig::from(options.clone());
        let decoder = RowDecoder::new::<D>(options.columns.as_deref());
        let columns = decoder.as_ref().ok().and_then(RowDecoder::columns).or(options.columns.clone());
        let decode = decoder.map(|decoder| {
            move |updates: FetchedUpdates, time: &T| {
                let rows = decoder.decode::<D>(&updates.batch)?.into_iter().zip(updates.diffs.iter());
                let diff = |diff: &i64| {
                    isize::try_from(*diff).map_err(|_| error!(Data, "a diff does not fit `isize`; read batches"))
                };
                rows.map(|(row, count)| Ok((row, time.clone(), diff(count)?))).collect()
            }
        });
        let (updates, source) = build(self, SourceConfig { columns, ..options }, decode);
        (updates.as_collection(), source)
    }

    fn source_delta_arrow(self, options: &SourceOptions) -> (StreamVec<'scope, T, DiffBatch>, DeltaSource) {
        build(
            self,
            options.clone().into(),
            Ok(|updates: FetchedUpdates, _: &T| Ok(vec![DiffBatch::new(updates.batch, updates.diffs)?])),
        )
    }
}

fn build<'scope, T: Epoch, I: Clone + 'static>(
    scope: Scope<'scope, T>,
    options: SourceConfig,
    convert: Result<impl Fn(FetchedUpdates, &T) -> Result<Vec<I>> + 'static>,
) -> (StreamVec<'scope, T, I>, DeltaSource) {
    let (worker, context) = (scope.worker(), DataflowContext::of(scope));
    let mut builder = OperatorBuilder::new("DeltaSource".into(), scope);
    let (mut output, stream) = builder.new_output::<Vec<I>>();
    let address = builder.operator_info().address;
    let (activator, waker) =
        (scope.activator_for(address.clone()), Arc::new(worker.sync_activator_for(address.to_vec())));
    context.sources.add(activator.clone());
    let (control, watcher, context_and_activator) =
        (ControlChannel::new(worker, address.clone()), FailureWatcher::new(worker, &address), (context, activator));
    let mut node =
        SourceNode::new(options.location.to_string(), worker.index(), control, context_and_activator.clone(), watcher);
    let started = convert.and_then(|convert| {
        node.fetcher = Some(io::fetcher(options.location.clone(), waker.clone())?);
        if worker.index() == COORDINATOR {
            let follower = io::follow(options.clone(), waker)?;
            node.enumerator = Some(SplitEnumerator::new(
                follower,
                options.clone(),
                context_and_activator,
                to_epoch(&T::minimum())?,
                worker.peers(),
            ));
        }
        Ok(convert)
    });
    let convert = started.map_err(|error| node.fail(error)).ok();
    let (node, alive, dataflow) = (Rc::new(RefCell::new(node)), Rc::new(()), address[0]);
    let mut operator = SourceOperator {
        node: node.clone(),
        handle: Rc::downgrade(&alive),
        worker: Some(worker.clone()),
        dataflow,
        stopped: false,
    };
    builder.build(|mut capabilities| {
        let mut capability = capabilities.pop();
        move |_| {
            let mut output = output.activate();
            if let Some(convert) = &convert {
                operator.emit(&mut capability, |capability, updates| {
                    output
                        .give(capability, &mut catch_panic(ErrorKind::Schema, || convert(updates, capability.time()))?);
                    Ok(())
                });
            }
            operator.end_if_orphaned();
        }
    });
    (stream, DeltaSource { node, worker: worker.clone(), dataflow, _alive: alive })
}

/// The state of the operator.
struct SourceOperator {
    node: Rc<RefCell<SourceNode>>,
    handle: Weak<()>,
    /// Kept until the source has ended, in case the dataflow must be dropped.
    worker: Option<Worker>,
    dataflow: usize,
    stopped: bool,
}

impl SourceOperator {
    fn emit<T: Epoch>(
        &mut self,
        capability: &mut Option<Capability<T>>,
        mut give: impl FnMut(&Capability<T>, FetchedUpdates) -> Result<()>,
    ) {
        let mut node = self.node.borrow_mut();
        node.receive();
        let mut emit = |node: &mut SourceNode| {
            let mut rows = 0;
            while rows < ROWS_PER_ACTIVATION {
                let (Some(output), Some(held)) = (node.next()?, capability.as_mut()) else { return Ok(()) };
                match output {
                    SourceOutput::Updates(epoch, updates) => {
                        rows += updates.diffs.len();
                        give(&held.delayed(&to_time::<T>(epoch)?.max(held.time().clone())), updates)?;
                    }
                    SourceOutput::Frontier(frontier) => {
                        held.downgrade(&to_time::<T>(frontier)?.max(held.time().clone()))
                    }
                    SourceOutput::End => *capability = None,
                }
            }
            node.activator.activate();
            Ok(())
        };
        if let Err(error) = emit(&mut node) {
            node.fail(error);
        }
    }

    /// Ends a source that has neither a handle nor a sink, since nothing else would stop it following or clean up after
    /// its failure.
    fn end_if_orphaned(&mut self) {
        let mut node = self.node.borrow_mut();
        let is_orphan = self.handle.strong_count() == 0 && node.context.sinks.is_empty();
        match &node.outcome {
            None if is_orphan && !std::mem::replace(&mut self.stopped, true) => node.stop_following(),
            Some(Err(error)) if is_orphan => {
                tracing::warn!(table = node.table, error = error.to_string(), "a source failed");
                if let Some(worker) = self.worker.take() {
                    drop_when(&worker, self.dataflow, || true);
                }
            }
            Some(Ok(())) => self.worker = None,
            _ => {}
        }
    }
}

impl Drop for SourceOperator {
    fn drop(&mut self) {
        if let Ok(mut node) = self.node.try_borrow_mut() {
            node.leave("dropped the source's dataflow");
        }
    }
}
