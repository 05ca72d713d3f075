//! Rough sizes of relations, from the sizes of the inputs alone.
//!
//! Every join is taken to follow a foreign key, from its larger table to its smaller.

use datafusion_expr::Expr;

use crate::relation::{JoinKind, Operator, Origin, Relation, as_equality};

/// The shares of its input that an equality keeps, that any other condition keeps, and that groups make up.
const EQUAL: f64 = 0.1;
const OTHER: f64 = 0.3;
const GROUPS: f64 = 0.1;

#[derive(Clone, Copy)]
pub struct Size {
    pub bytes: f64,
    /// The size of its largest table, before any condition.
    pub whole: f64,
}

pub struct Sizes<'a> {
    input_bytes: &'a [u64],
    shared: Vec<Size>,
}

impl Size {
    fn of_table(bytes: f64) -> Self {
        Self { bytes: bytes.max(1.0), whole: bytes.max(1.0) }
    }

    fn part(self, share: f64) -> Self {
        Self { bytes: self.bytes * share, ..self }
    }

    /// `keys` is the size of a table that has each value of the keys once.
    pub fn join(self, other: Self, keys: f64) -> Self {
        Self {
            bytes: self.bytes * other.bytes / keys.min(self.whole).min(other.whole),
            whole: self.whole.max(other.whole),
        }
    }
}

impl<'a> Sizes<'a> {
    pub fn new(input_bytes: &'a [u64]) -> Self {
        Self { input_bytes, shared: Vec::new() }
    }

    pub fn add_shared(&mut self, relation: &Relation) {
        self.shared.push(self.of(relation));
    }

    pub fn of(&self, relation: &Relation) -> Size {
        let input = |nth: usize| self.of(&relation.inputs[nth]);
        let share = |condition: &Expr| if as_equality(condition).is_some() { EQUAL } else { OTHER };
        match &relation.operator {
            Operator::Read(Origin::Input(nth), _) => {
                Size::of_table(self.input_bytes.get(*nth).map_or(1.0, |own| *own as f64))
            }
            Operator::Read(Origin::Shared(nth), _) => self.shared[*nth],
            Operator::Read(..) | Operator::Start | Operator::Values(..) => Size::of_table(1.0),
            Operator::Filter(conditions) => input(0).part(conditions.iter().map(share).product()),
            Operator::Aggregate { keys, .. } if keys.is_empty() => Size::of_table(1.0),
            Operator::Aggregate { .. } => Size::of_table(input(0).bytes * GROUPS),
            Operator::Join(JoinKind::Inner, _) => input(0).join(input(1), f64::MAX),
            Operator::Join(JoinKind::Semi, _) => input(0).part(OTHER),
            Operator::Union => Size::of_table(relation.inputs.iter().map(|own| self.of(own).bytes).sum()),
            _ => input(0),
        }
    }
}
