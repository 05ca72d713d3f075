//! Collects the evidence for a CSV column's type and locale format, one value at a time.

use crate::inference::text_type::TypeCandidates;
use crate::locale_format::{DateOrder, date_time, is_digits, is_iso, number};
use crate::parse_error::shortened;

/// A value and its line.
pub type ExampleValue = (u64, String);

/// The evidence that a column's values give for its type and its locale format.
#[derive(Clone, Debug, Default)]
pub struct LocaleEvidence {
    /// The candidates for the values that read the same in every locale.
    plain: TypeCandidates,
    /// The candidates for the other values, in each variant.
    variants: [TypeCandidates; 2],
    /// For numbers and for dates, how many values only variant 0 accepts, and how many only variant 1.
    pub votes: [[u64; 2]; 2],
    /// The first number, and the first date, that the two variants read differently.
    pub ambiguous: [Option<ExampleValue>; 2],
    pub short_year: Option<ExampleValue>,
    /// The first number with a decimal comma, and whether any such number cannot be a list such as `4,10`.
    pub comma: Option<ExampleValue>,
    pub is_no_list: bool,
    /// How many values can only be text, counted up to a few in each block, and the first of them.
    words: u64,
    first_word: Option<ExampleValue>,
    /// Whether any value must be normalized before it is parsed.
    pub needs_normalizing: bool,
}

const MAX_OUTLIERS: u64 = 32;

pub const NUMBERS: usize = 0;
pub const DATES: usize = 1;

impl LocaleEvidence {
    #[inline]
    pub fn observe(&mut self, text: &str, line: u64, order: Option<DateOrder>) {
        let is_word = self.is_text() && text.bytes().all(|byte| byte.is_ascii_alphanumeric());
        if !self.plain.observe_integer(text) && !is_word {
            self.observe_other(text, line, order);
        }
    }

    /// Whether more than a few values are text in every locale.
    #[inline]
    pub fn is_text(&self) -> bool {
        self.words >= MAX_OUTLIERS
    }

    /// If only a few of the column's `values` keep it from having a type, returns the first of them.
    pub fn first_outlier(&self, values: u64) -> Option<&ExampleValue> {
        self.first_word.as_ref().filter(|_| !self.is_text() && 2 * self.words < values)
    }

    fn observe_plain(&mut self, text: &str, line: u64) {
        let candidates = TypeCandidates::of(text);
        self.plain.merge(candidates);
        if candidates.is_text() && text.parse::<f64>().is_err() {
            self.words += 1;
            self.first_word.get_or_insert_with(|| (line, shortened(text)));
        }
    }

    fn observe_other(&mut self, written: &str, line: u64, order: Option<DateOrder>) {
        let text = written.trim();
        self.needs_normalizing |= text.len() < written.len();
        if is_iso(text) {
            return self.observe_plain(text, line);
        }
        let (mut kind, mut read) = (NUMBERS, [false, true].map(|comma| number(text, comma)));
        if read == [None, None] {
            let date_times = [false, true].map(|month_first| date_time(text, month_first, order));
            if order.is_none() && date_times.iter().flatten().any(|(_, is_short)| *is_short) {
                self.short_year.get_or_insert_with(|| (line, text.into()));
            }
            (kind, read) = (DATES, date_times.map(|date_time| Some(date_time?.0.into())));
        }
        match &read {
            [None, None] => return self.observe_plain(text, line),
            [Some(a), Some(b)] if a != b => _ = self.ambiguous[kind].get_or_insert_with(|| (line, shortened(text))),
            [Some(_), Some(_)] => {}
            // This is no vote, because IP addresses and versions also have full stops between groups of three digits.
            [None, _] if kind == NUMBERS && !text.contains(',') => {}
            [first, _] => self.votes[kind][usize::from(first.is_none())] += 1,
        }
        if let (NUMBERS, [None, _], Some((whole, fraction))) = (kind, &read, text.split_once(',')) {
            self.comma.get_or_insert_with(|| (line, shortened(text)));
            let has_zero_in_front = fraction.starts_with('0') && fraction.len() > 1;
            self.is_no_list |= !is_digits(whole) || !is_digits(fraction) || has_zero_in_front;
        }
        self.needs_normalizing = true;
        for (candidates, read) in self.variants.iter_mut().zip(read) {
            candidates.observe(read.as_deref().unwrap_or("text"));
            if read.as_deref() != Some(text) {
                candidates.mark_normalized();
            }
        }
    }

    pub fn merge(&mut self, later: Self) {
        self.plain.merge(later.plain);
        for (own, later) in self.variants.iter_mut().zip(later.variants) {
            own.merge(later);
        }
        for (own, later) in self.votes.iter_mut().flatten().zip(later.votes.as_flattened()) {
            *own += later;
        }
        let examples = self.ambiguous.iter_mut().chain([&mut self.short_year, &mut self.comma, &mut self.first_word]);
        let later_examples = later.ambiguous.into_iter().chain([later.short_year, later.comma, later.first_word]);
        for (own, later) in examples.zip(later_examples) {
            *own = own.take().or(later);
        }
        self.is_no_list |= later.is_no_list;
        (self.needs_normalizing, self.words) =
            (self.needs_normalizing || later.needs_normalizing, self.words + later.words);
    }

    /// The column's type candidates if it is read in `variant`.
    pub fn candidates(&self, variant: usize) -> TypeCandidates {
        let mut candidates = self.plain;
        candidates.merge(self.variants[variant]);
        candidates
    }
}
