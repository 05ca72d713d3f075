//! Typed expressions, and their evaluation on a batch of rows.
//!
//! An expression cannot be cloned, so it never holds a subexpression twice, and building and evaluating it is linear in
//! its size. Whether a subexpression is evaluated for a row depends on that row alone, so an error does not depend on
//! how rows are batched.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, RecordBatch, UInt32Array, new_empty_array};
use arrow::compute::{and_kleene, interleave, or_kleene, take};
use arrow::datatypes::DataType;
use datafusion_common::{Result, ScalarValue};
use datafusion_expr::ColumnarValue;

use crate::comparison::equal;

/// Computes a column from its arguments and the number of rows. Only a literal argument is passed as a scalar.
type Kernel = Box<dyn Fn(&[ColumnarValue], usize) -> Result<ArrayRef> + Send + Sync>;

/// A constant text that may be longer than this is computed only when a row needs it, so that planning stays cheap.
const MAX_FOLDED_BYTES: u64 = 1 << 16;

pub struct Expression {
    data_type: DataType,
    can_fail: bool,
    depth: usize,
    arguments: Vec<Expression>,
    kind: ExpressionKind,
}

enum ExpressionKind {
    Column(usize),
    Literal(ScalarValue),
    Call(Kernel),
    /// The arguments are the operand if there is one, each WHEN with its THEN, and the ELSE.
    Case {
        has_operand: bool,
    },
    Coalesce,
    /// AND or OR. `decided_by` is the left value that decides the result: `false` for AND, and `true` for OR.
    Logic {
        decided_by: bool,
    },
}

/// A selection of a batch's rows. Only the columns that an expression reads are copied.
#[derive(Clone)]
struct SelectedRows<'a> {
    columns: &'a [ArrayRef],
    /// The indices of the selected rows, or `None` for all rows.
    selected: Option<UInt32Array>,
    count: usize,
}

impl SelectedRows<'_> {
    /// Narrows the selection. `positions` are ascending indices into it.
    fn select(&self, positions: &[u32]) -> Self {
        if positions.len() == self.count {
            return self.clone();
        }
        let in_batch = |at: &u32| self.selected.as_ref().map_or(*at, |selected| selected.value(*at as usize));
        let selected = Some(UInt32Array::from_iter_values(positions.iter().map(in_batch)));
        Self { columns: self.columns, selected, count: positions.len() }
    }

    fn positions(&self) -> Vec<u32> {
        (0..self.count as u32).collect()
    }
}

/// A column that is assembled from several arrays, such as the branches of a CASE.
struct Merged {
    parts: Vec<ArrayRef>,
    /// For each row, the index of its part and its index in that part.
    sources: Vec<(usize, usize)>,
}

impl Merged {
    fn new(rows: &SelectedRows) -> Self {
        Self { parts: Vec::new(), sources: vec![(0, 0); rows.count] }
    }

    /// Gives the rows at `positions` the expression's value, in place of any that they had.
    fn set(&mut self, positions: &[u32], expression: &Expression, rows: &SelectedRows) -> Result<()> {
        if positions.is_empty() {
            return Ok(());
        }
        let (part, step) = match expression.as_literal() {
            Some(literal) => (literal.to_array()?, 0),
            None => (expression.array(&rows.select(positions))?, 1),
        };
        for (nth, at) in positions.iter().enumerate() {
            self.sources[*at as usize] = (self.parts.len(), nth * step);
        }
        self.parts.push(part);
        Ok(())
    }

    fn finish(self) -> Result<ArrayRef> {
        match &self.parts[..] {
            [whole] if whole.len() == self.sources.len() => Ok(whole.clone()),
            parts => Ok(interleave(&parts.iter().map(AsRef::as_ref).collect::<Vec<_>>(), &self.sources)?),
        }
    }
}

/// Whether a call on these literals may give more than [`MAX_FOLDED_BYTES`]. The estimate is the product of the two
/// largest arguments, as in `repeat(text, count)` and `replace(text, 'a', other_text)`.
fn may_be_long(arguments: &[Expression], result: &DataType) -> bool {
    if !result.is_string() && !result.is_binary() {
        return false;
    }
    let size = |argument: &Expression| match argument.as_literal() {
        Some(ScalarValue::Int64(Some(count))) => count.unsigned_abs(),
        Some(ScalarValue::Binary(Some(bytes))) => bytes.len() as u64,
        _ => argument.as_text().map_or(0, str::len) as u64,
    };
    let mut sizes: Vec<_> = arguments.iter().map(size).collect();
    sizes.sort_unstable();
    matches!(sizes[..], [.., second, largest] if largest.saturating_mul(second.max(1)) > MAX_FOLDED_BYTES)
}

impl Expression {
    /// Folds an expression of literals into a literal. One that fails is kept, and is an error only if a row reaches
    /// it.
    fn new(kind: ExpressionKind, arguments: Vec<Self>, data_type: DataType, fails_itself: bool) -> Self {
        let can_fail = fails_itself || arguments.iter().any(|argument| argument.can_fail);
        let depth = arguments.iter().map(|argument| argument.depth + 1).max().unwrap_or_default();
        let is_constant = arguments.iter().all(|argument| argument.as_literal().is_some())
            && !(matches!(kind, ExpressionKind::Call(_)) && may_be_long(&arguments, &data_type));
        let whole = Self { data_type, can_fail, depth, arguments, kind };
        let value =
            || ScalarValue::try_from_array(&whole.array(&SelectedRows { columns: &[], selected: None, count: 1 })?, 0);
        is_constant.then(value).and_then(Result::ok).map_or(whole, Self::literal)
    }

    pub fn column(at: usize, data_type: DataType) -> Self {
        Self { data_type, can_fail: false, depth: 0, arguments: Vec::new(), kind: ExpressionKind::Column(at) }
    }

    pub fn literal(value: impl Into<ScalarValue>) -> Self {
        let value = value.into();
        Self {
            data_type: value.data_type(),
            can_fail: false,
            depth: 0,
            arguments: Vec::new(),
            kind: ExpressionKind::Literal(value),
        }
    }

    pub fn call(
        arguments: Vec<Self>,
        result: DataType,
        kernel: impl Fn(&[ColumnarValue], usize) -> Result<ArrayRef> + Send + Sync + 'static,
    ) -> Self {
        Self::new(ExpressionKind::Call(Box::new(kernel)), arguments, result, true)
    }

    /// A call whose kernel takes its literals as columns too.
    pub fn of_arrays(
        arguments: Vec<Self>,
        result: DataType,
        kernel: impl Fn(&[ArrayRef]) -> Result<ArrayRef> + Send + Sync + 'static,
    ) -> Self {
        Self::call(arguments, result, move |values, rows| {
            kernel(&values.iter().map(|value| value.to_array(rows)).collect::<Result<Vec<_>>>()?)
        })
    }

    /// Declares that the call itself never fails, so that it may be evaluated for rows that do not need it.
    pub fn infallible(self) -> Self {
        Self { can_fail: self.arguments.iter().any(|argument| argument.can_fail), ..self }
    }

    pub fn case(has_operand: bool, arguments: Vec<Self>, result: DataType) -> Self {
        Self::new(ExpressionKind::Case { has_operand }, arguments, result, false)
    }

    pub fn coalesce(arguments: Vec<Self>, result: DataType) -> Self {
        Self::new(ExpressionKind::Coalesce, arguments, result, false)
    }

    pub fn logic(decided_by: bool, left: Self, right: Self) -> Self {
        Self::new(ExpressionKind::Logic { decided_by }, vec![left, right], DataType::Boolean, false)
    }

    pub fn data_type(&self) -> &DataType {
        &self.data_type
    }

    pub fn can_fail(&self) -> bool {
        self.can_fail
    }

    pub fn depth(&self) -> usize {
        self.depth
    }

    pub fn as_literal(&self) -> Option<&ScalarValue> {
        if let ExpressionKind::Literal(value) = &self.kind { Some(value) } else { None }
    }

    pub fn as_text(&self) -> Option<&str> {
        self.as_literal()?.try_as_str()?
    }

    /// The columns that a call casts to text before it uses them.
    pub fn columns_cast_to_text(&self) -> Vec<usize> {
        let of_argument = |argument: &Self| match &argument.arguments[..] {
            [Self { kind: ExpressionKind::Column(at), .. }] if argument.data_type.is_string() => vec![*at],
            _ => argument.columns_cast_to_text(),
        };
        self.arguments.iter().flat_map(of_argument).collect()
    }

    pub fn evaluate(&self, rows: &RecordBatch) -> Result<ArrayRef> {
        self.evaluate_columns(rows.columns(), rows.num_rows())
    }

    pub fn evaluate_columns(&self, columns: &[ArrayRef], count: usize) -> Result<ArrayRef> {
        self.array(&SelectedRows { columns, selected: None, count })
    }

    fn value(&self, rows: &SelectedRows) -> Result<ColumnarValue> {
        self.as_literal().map_or_else(|| self.array(rows).map(Into::into), |literal| Ok(literal.clone().into()))
    }

    fn array(&self, rows: &SelectedRows) -> Result<ArrayRef> {
        match &self.kind {
            _ if rows.count == 0 => Ok(new_empty_array(&self.data_type)),
            ExpressionKind::Column(at) => match &rows.selected {
                Some(selected) => Ok(take(&rows.columns[*at], selected, None)?),
                None => Ok(rows.columns[*at].clone()),
            },
            ExpressionKind::Literal(value) => value.to_array_of_size(rows.count),
            ExpressionKind::Call(kernel) => {
                let mut values = Vec::with_capacity(self.arguments.len());
                for argument in &self.arguments {
                    values.push(argument.value(rows)?);
                }
                kernel(&values, rows.count)
            }
            ExpressionKind::Case { has_operand } => self.first_match(*has_operand, rows),
            ExpressionKind::Coalesce => self.first_value(rows),
            ExpressionKind::Logic { decided_by } => self.connect(*decided_by, rows),
        }
    }

    fn first_match(&self, has_operand: bool, rows: &SelectedRows) -> Result<ArrayRef> {
        let (operand, branches) = self.arguments.split_at(has_operand.into());
        let operand = operand.first().map(|operand| operand.array(rows)).transpose()?;
        let (mut merged, mut open) = (Merged::new(rows), rows.positions());
        for branch in branches.chunks(2) {
            let matched = match branch {
                _ if open.is_empty() => break,
                [when, _] => {
                    let holds = match &operand {
                        Some(operand) => {
                            let operand = take(operand, &UInt32Array::from(open.clone()), None)?;
                            equal(&operand.into(), &when.value(&rows.select(&open))?)?
                        }
                        None => when.array(&rows.select(&open))?.as_boolean().clone(),
                    };
                    let mut holds = holds.iter();
                    open.extract_if(.., |_| holds.next() == Some(Some(true))).collect()
                }
                _ => std::mem::take(&mut open),
            };
            merged.set(&matched, &branch[branch.len() - 1], rows)?;
        }
        merged.finish()
    }

    fn first_value(&self, rows: &SelectedRows) -> Result<ArrayRef> {
        let (mut merged, mut open) = (Merged::new(rows), rows.positions());
        for argument in &self.arguments {
            merged.set(&open, argument, rows)?;
            let Some(nulls) = merged.parts.last().and_then(|part| part.logical_nulls()) else { break };
            open.retain(|at| nulls.is_null(merged.sources[*at as usize].1));
        }
        merged.finish()
    }

    fn connect(&self, decided_by: bool, rows: &SelectedRows) -> Result<ArrayRef> {
        let (left, right) = (self.arguments[0].array(rows)?, &self.arguments[1]);
        let left = left.as_boolean();
        let right = if right.can_fail {
            let is_open = |at: &u32| left.is_null(*at as usize) || left.value(*at as usize) != decided_by;
            let open: Vec<_> = (0..rows.count as u32).filter(is_open).collect();
            let values = right.array(&rows.select(&open))?;
            let mut values = values.as_boolean().iter();
            (0..rows.count as u32).map(|at| if is_open(&at) { values.next()? } else { None }).collect::<BooleanArray>()
        } else {
            right.array(rows)?.as_boolean().clone()
        };
        Ok(Arc::new(if decided_by { or_kleene(left, &right) } else { and_kleene(left, &right) }?))
    }
}
