//! A table's versions, and the map between them and a stream's epochs.

use std::ops::Range;
use std::time::{Duration, SystemTime};

use differential_deltalake_core::error::{Result, bail};
use differential_deltalake_core::options::{DEFAULT_APP_ID, TableLocation};
use futures::{StreamExt, TryStreamExt};

use crate::log::actions::{CommitInfo, CommitLine};
use crate::log::snapshot::Snapshot;
use crate::log::{CommitFile, LogListing, commit_path};
use crate::runtime;
use crate::store::{PARALLEL, Store};
use crate::stream::progress::StreamProgress;

/// The byte range that covers nearly any `commitInfo`, which is the first line of our commits.
const FIRST_LINE_BYTES: u64 = 16 << 10;

/// One version of a table. The fields that describe a sink's commit are `None` if another program wrote it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Version {
    /// Its number.
    pub version: u64,
    /// When it was written, by its writer's clock.
    pub time: Option<SystemTime>,
    /// The operation name that its writer recorded.
    pub operation: Option<String>,
    /// The stream that wrote it.
    pub app_id: Option<String>,
    /// The epochs that it covers.
    pub epochs: Option<Range<i64>>,
    /// Rows written.
    pub rows_added: Option<u64>,
    /// Rows deleted.
    pub rows_removed: Option<u64>,
    /// The sources whose offsets it advanced, such as the files of `ddlake load`.
    pub inputs: Vec<String>,
    /// The first and last epoch at which the rows may have changed.
    changed: Option<(i64, i64)>,
}

/// Which version shows the table as it was when an epoch completed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum EpochVersion {
    /// This version holds exactly the updates up to and including the epoch.
    Exact(u64),
    /// The epoch was committed together with later ones, so no version holds exactly its state.
    Between {
        /// The version that holds the updates before the group.
        before: u64,
        /// The version that holds the whole group.
        after: u64,
    },
    /// The stream has not committed the epoch yet.
    Pending,
    /// Log cleanup has removed the versions that are needed to answer.
    Expired,
}

/// The versions that a table's log holds, read at one moment.
///
/// ```
#[doc = crate::sample_lake!()]
/// use differential_deltalake::{EpochVersion, History};
///
/// let history = History::read("lake/orders")?;
/// assert_eq!(history.version_at(1), EpochVersion::Exact(2));
/// assert_eq!(history.epochs_of(2), Some(1..2));
/// # Ok::<(), differential_deltalake::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct History {
    versions: Vec<Version>,
    app_id: String,
    /// The oldest version that can still be read.
    oldest: u64,
    /// The `txn` actions at `oldest`, if the log does not go back to version 0.
    transactions: std::collections::HashMap<String, i64>,
}

impl History {
    /// Reads the log. The epochs are those of the default `app_id`, unless [`Self::app_id`] names another.
    pub fn read(table: impl Into<TableLocation>) -> Result<Self> {
        let location = table.into();
        runtime::on_own_thread(|| Self::read_from(&Store::open(&location)?)).map_err(|error| error.at(&location))
    }

    #[doc(hidden)]
    pub fn read_from(store: &Store) -> Result<Self> {
        let listing = store.block(LogListing::read(store))?;
        let Some(latest) = listing.latest() else { return Err(store.no_table()) };
        // The first version after which the log has no gap.
        let unbroken = (0..=latest).rev().take_while(|version| listing.commits.contains(version)).last();
        let unbroken = unbroken.unwrap_or(latest + 1);
        let (oldest, transactions) = match listing.checkpoints.range(unbroken.saturating_sub(1)..).next() {
            _ if unbroken == 0 => (0, Default::default()),
            Some(checkpoint) => (*checkpoint, Snapshot::at(store, *checkpoint)?.transactions()?),
            None => bail!(Table, "the log lacks {}; restore it from a copy", commit_path(unbroken - 1)),
        };
        let read = async |version| info(store, version, version == latest).await.map(|info| describe(version, info));
        let versions = futures::stream::iter(unbroken..=latest).map(read).buffered(PARALLEL).try_collect();
        Ok(Self { versions: store.block(versions)?, app_id: DEFAULT_APP_ID.into(), oldest, transactions })
    }

    /// Selects the stream whose epochs are mapped to versions.
    #[must_use]
    pub fn app_id(mut self, app_id: impl Into<String>) -> Self {
        self.app_id = app_id.into();
        self
    }

    /// Every version whose commit is still in the log, oldest first.
    pub fn versions(&self) -> &[Version] {
        &self.versions
    }

    fn own(&self) -> impl DoubleEndedIterator<Item = &Version> {
        self.versions.iter().filter(|version| version.app_id.as_ref() == Some(&self.app_id))
    }

    /// The stream's last committed interval as of the oldest version.
    fn base(&self) -> Option<StreamProgress> {
        StreamProgress::read(&self.app_id, &self.transactions)
    }

    /// The epochs that `version` committed, if the stream wrote it.
    pub fn epochs_of(&self, version: u64) -> Option<Range<i64>> {
        let logged = self.own().find(|own| own.version == version).and_then(|own| own.epochs.clone());
        logged.or_else(|| self.base().filter(|base| base.version == version).map(|base| base.lower..base.upper))
    }

    /// The stream's frontier at any version: the version holds the updates before this epoch, and no others.
    pub fn frontier_at(&self, version: u64) -> Option<i64> {
        let logged = self.own().rev().filter(|own| own.version <= version).find_map(|own| own.epochs.as_ref());
        logged.map(|epochs| epochs.end).or(self.base().filter(|base| base.version <= version).map(|base| base.upper))
    }

    /// The stream's stored frontier, from which a restart resumes.
    pub fn frontier(&self) -> Option<i64> {
        self.frontier_at(u64::MAX)
    }

    /// The version that holds the updates up to and including `epoch`.
    pub fn version_at(&self, epoch: i64) -> EpochVersion {
        if self.frontier().is_none_or(|frontier| epoch >= frontier) {
            return EpochVersion::Pending;
        }
        // The oldest version is the answer for every epoch since the stream's last change at or before that version.
        let known_from = self.base().map_or(i64::MIN, |base| {
            let earlier = || self.own().filter(|own| own.version <= self.oldest);
            let last_change = earlier().rev().find_map(|own| own.changed).map(|(_, last)| last);
            let unchanged_from = earlier().find_map(|own| own.epochs.as_ref()).map(|epochs| epochs.start);
            last_change.or(unchanged_from).unwrap_or(base.upper.saturating_sub(1))
        });
        if epoch < known_from {
            return EpochVersion::Expired;
        }
        let claim = self.own().next().filter(|_| self.base().is_none());
        let mut before = claim.map_or(self.oldest, |claim| claim.version.max(self.oldest));
        for own in self.own().filter(|own| own.version > self.oldest) {
            match own.changed {
                Some((_, last)) if last <= epoch => before = own.version,
                Some((first, _)) if first <= epoch => return EpochVersion::Between { before, after: own.version },
                Some(_) => break,
                None => {}
            }
        }
        EpochVersion::Exact(before)
    }
}

/// Reads a commit's `commitInfo`. Unless `read_whole` is set, it first tries the start of the file alone.
async fn info(store: &Store, version: u64, read_whole: bool) -> Result<Option<CommitInfo>> {
    // After a failure the whole commit is read, which reports it.
    let start =
        if read_whole { None } else { store.log.read_start(store, version, FIRST_LINE_BYTES).await.ok().flatten() };
    let first =
        start.and_then(|bytes| serde_json::Deserializer::from_slice(&bytes).into_iter::<CommitLine>().next()?.ok());
    match first.and_then(|line| line.commit_info) {
        Some(info) => Ok(Some(info)),
        None => match CommitFile::read(store, version).await? {
            Some(commit) => Ok(commit.info().cloned()),
            None => bail!(Table, "{} was removed while the log was read; try again", commit_path(version)),
        },
    }
}

pub fn describe(version: u64, info: Option<CommitInfo>) -> Version {
    let CommitInfo { in_commit_timestamp, timestamp, operation, ddlake: ours, .. } = info.unwrap_or_default();
    Version {
        version,
        time: in_commit_timestamp
            .as_u64()
            .or(timestamp.as_u64())
            .and_then(|millis| SystemTime::UNIX_EPOCH.checked_add(Duration::from_millis(millis))),
        operation: operation.as_str().map(String::from),
        epochs: ours.as_ref().and_then(|ours| ours.epochs).map(|(lower, upper)| lower..upper),
        rows_added: ours.as_ref().map(|ours| ours.rows_added),
        rows_removed: ours.as_ref().map(|ours| ours.rows_removed),
        changed: ours.as_ref().and_then(|ours| ours.changed),
        app_id: ours.as_ref().map(|ours| ours.app_id.clone()).filter(|app_id| !app_id.is_empty()),
        inputs: ours.map(|ours| ours.inputs).unwrap_or_default(),
    }
}
