//! How far a sink is behind each of its inputs.
//!
//! An input is a line of units, such as versions or bytes. A *position* counts the units before it.
//!
//! ```text
//! ──── durable ────┤──── fed, in epochs that are not durable ────┤──── unread ────┤ end
//! ```

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use differential_deltalake_delta::runtime;

use super::meter::Meter;

/// The most positions that are remembered separately. Further ones are merged into the last.
const MAX_POSITIONS: usize = 4096;

/// How far a sink is behind one input.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct InputLag {
    /// The input's path or URL.
    pub input: String,
    /// What `backlog` counts: `files`, `versions`, `offsets` or `bytes`.
    pub unit: &'static str,
    /// How much the input has that is not durable in the sink's table.
    pub backlog: u64,
    /// How long ago the oldest part of that reached the input.
    pub lag: Duration,
}

/// Times are in milliseconds since 1970.
pub(super) struct Backlog {
    unit: &'static str,
    durable: u64,
    /// Positions that have been fed, each with the frontier at which it is durable.
    fed: VecDeque<(u64, i64)>,
    end: u64,
    /// For some positions after `durable`, the earliest time at which a unit just before them arrived.
    arrivals: BTreeMap<u64, i64>,
    /// When the end was last looked for.
    looked: i64,
}

impl Backlog {
    fn new(unit: &'static str, position: u64, now: i64) -> Self {
        Self { unit, durable: position, fed: VecDeque::new(), end: position, arrivals: BTreeMap::new(), looked: now }
    }

    fn fed_position(&self) -> u64 {
        self.fed.back().map_or(self.durable, |(position, _)| *position)
    }

    fn on_arrival(&mut self, position: u64, mut time: i64) {
        let is_full = self.arrivals.len() >= MAX_POSITIONS;
        if let Some(last) = self.arrivals.last_entry().filter(|last| is_full && *last.key() < position) {
            time = time.min(last.remove());
        }
        self.end = self.end.max(position);
        self.arrivals.entry(position).and_modify(|known| *known = time.min(*known)).or_insert(time);
    }

    fn on_end(&mut self, end: u64, now: i64) {
        let looked = std::mem::replace(&mut self.looked, now);
        if end > self.end {
            self.on_arrival(end, looked);
        }
    }

    fn on_unread(&mut self, times: &[i64]) {
        self.end = self.fed_position();
        self.arrivals.split_off(&(self.end + 1));
        for times in times.chunks(times.len().div_ceil(MAX_POSITIONS / 4).max(1)) {
            self.on_arrival(self.end + times.len() as u64, times.iter().copied().min().unwrap_or_default());
        }
    }

    fn on_fed(&mut self, position: u64, frontier: i64) {
        let (last, after) = self.fed.back().copied().unwrap_or((self.durable, i64::MIN));
        if position > last {
            if frontier <= after || self.fed.len() >= MAX_POSITIONS {
                self.fed.pop_back();
            }
            self.fed.push_back((position, frontier.max(after)));
        }
    }

    /// A run that has finished is behind nothing.
    pub fn clear(&mut self) {
        *self = Self::new(self.unit, self.end, self.looked);
    }

    pub fn measure(&mut self, input: &str, frontier: Option<i64>, now: i64) -> InputLag {
        let frontier = frontier.unwrap_or(i64::MIN);
        while let Some((position, _)) = self.fed.pop_front_if(|(_, durable_at)| *durable_at <= frontier) {
            self.durable = position;
        }
        self.arrivals = self.arrivals.split_off(&(self.durable + 1));
        let age = self.arrivals.values().min().map_or(0, |oldest| now.saturating_sub(*oldest).max(0));
        let (backlog, lag) = (self.end.saturating_sub(self.durable), Duration::from_millis(age as u64));
        InputLag { input: input.into(), unit: self.unit, backlog, lag }
    }
}

/// Tells some sinks' meters of one input. Any thread can use it. The default one has no sinks.
#[derive(Clone, Default)]
pub struct InputMeter {
    meters: Vec<Arc<Meter>>,
    name: String,
}

impl InputMeter {
    pub fn new(meters: Vec<Arc<Meter>>, name: impl Into<String>) -> Self {
        Self { meters, name: name.into() }
    }

    /// The same input's meter for only one of the sinks.
    pub fn of(&self, meter: &Arc<Meter>) -> Self {
        Self::new(vec![meter.clone()], &self.name)
    }

    fn each(&self, mut change: impl FnMut(&mut Backlog)) {
        for meter in &self.meters {
            meter.inputs().get_mut(&self.name).into_iter().for_each(&mut change);
        }
    }

    /// Begins to measure, with all before `position` durable.
    pub fn start(&self, unit: &'static str, position: u64) {
        for meter in &self.meters {
            meter.inputs().insert(self.name.clone(), Backlog::new(unit, position, runtime::now()));
        }
    }

    /// The input now ends at `end`. What is new has arrived since the last call.
    pub fn on_end(&self, end: u64) {
        self.each(|own| own.on_end(end, runtime::now()));
    }

    /// The known end, if nobody has looked for it within `period`.
    pub fn stale_end(&self, period: Duration) -> Option<u64> {
        let (mut end, since) = (None, runtime::now() - period.as_millis() as i64);
        self.each(|own| end = (own.looked <= since).then_some(own.end));
        end
    }

    /// The unit at `position` arrived at `time`, in milliseconds since 1970.
    pub fn on_arrival(&self, position: u64, time: i64) {
        self.each(|own| own.on_arrival(position + 1, time));
    }

    /// All that is unread is one unit for each of these times, in the order in which they will be fed.
    pub fn on_unread(&self, times: &[i64]) {
        self.each(|own| own.on_unread(times));
    }

    /// All before `position` has been fed, and is durable once the sink's frontier reaches `frontier`.
    pub fn on_fed(&self, position: u64, frontier: i64) {
        self.each(|own| own.on_fed(position, frontier));
    }

    /// As [`Self::on_fed`], for one more unit.
    pub fn on_next_fed(&self, frontier: i64) {
        self.each(|own| own.on_fed(own.fed_position() + 1, frontier));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_backlog_and_its_age_are_those_of_a_list_of_units() {
        let (mut random, mut backlog) = (1u64, Backlog::new("files", 0, 0));
        let mut next = |below: u64| {
            random = random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            (random >> 33) % below
        };
        // Each unit has its time, and its frontier once it is fed.
        let (mut units, mut epoch, mut frontier) = (Vec::<(i64, Option<i64>)>::new(), 0, 0);
        for now in 100..5000 {
            match next(4) {
                0 => {
                    units.retain(|(_, fed)| fed.is_some());
                    let times: Vec<_> = (0..next(5)).map(|_| now - next(100) as i64).collect();
                    backlog.on_unread(&times);
                    units.extend(times.into_iter().map(|time| (time, None)));
                }
                1 | 2 if let Some(at) = units.iter().position(|(_, fed)| fed.is_none()) => {
                    epoch += next(2) as i64;
                    units[at].1 = Some(epoch + 1);
                    backlog.on_fed(at as u64 + 1, epoch + 1);
                }
                _ => frontier = epoch.min(frontier + 1),
            }
            let behind = || units.iter().filter(|(_, fed)| fed.is_none_or(|fed| fed > frontier));
            let age = behind().map(|(time, _)| now - time).max().unwrap_or(0);
            let measured = backlog.measure("in", Some(frontier), now);
            assert_eq!((measured.backlog, measured.lag.as_millis()), (behind().count() as u64, age as u128));
        }
    }
}
