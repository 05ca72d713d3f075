//! One expression of a table, and the rows that violate it.

use std::fmt;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, NullArray, make_comparator, new_null_array};
use arrow::compute::{SortOptions, concat};
use arrow::datatypes::DataType;
use differential_deltalake_core::error::{Result, error};
use differential_deltalake_core::row::conform::show;
use differential_deltalake_core::row::floats::canonical;
use differential_deltalake_core::row::table_layout::TableLayout;
#[cfg(feature = "constraints")]
use differential_deltalake_expressions::spark::SparkExpression;

#[cfg(not(feature = "constraints"))]
enum SparkExpression {}

#[cfg(not(feature = "constraints"))]
impl SparkExpression {
    fn columns(&self) -> &[usize] {
        match *self {}
    }

    fn evaluate(&self, _: &[ArrayRef], _: usize) -> Result<ArrayRef, String> {
        match *self {}
    }
}

pub struct Violation {
    pub row: usize,
    /// The rest of a sentence whose subject is the row.
    pub cause: String,
}

pub struct Rule {
    /// Such as "the constraint `positive`".
    name: String,
    sql: String,
    result: DataType,
    expression: SparkExpression,
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.name, self.sql)
    }
}

impl Rule {
    #[cfg(feature = "constraints")]
    pub fn new(layout: &TableLayout, name: String, sql: String, result: &DataType, remedy: &str) -> Result<Self> {
        let expression = SparkExpression::new(&sql, layout.table.fields(), result).and_then(|expression| {
            // Spark pads such values for some operators, and not for others.
            let reads_char = expression.columns().iter().any(|at| layout.is_char(*at));
            if reads_char { Err("a `char(n)` column is not supported".into()) } else { Ok(expression) }
        });
        match expression {
            Ok(expression) => Ok(Self { name, sql, result: result.clone(), expression }),
            Err(cause) => Err(error!(Table, "{name} ({sql}) cannot be evaluated as Spark does: {cause}; {remedy}")),
        }
    }

    #[cfg(not(feature = "constraints"))]
    pub fn new(_: &TableLayout, name: String, sql: String, _: &DataType, _: &str) -> Result<Self> {
        Err(error!(Table, "this build cannot evaluate {name} ({sql}); turn on the cargo feature `constraints`"))
    }

    /// The positions of the columns that it reads.
    pub fn columns(&self) -> &[usize] {
        self.expression.columns()
    }

    /// The value of a rule that reads none of the table's `width` columns.
    pub fn constant(&self, width: usize, rows: usize) -> Result<ArrayRef> {
        let fails = |cause: &str| error!(Table, "{self} has no value ({cause}); give the input that column");
        if !self.columns().is_empty() {
            return Err(fails("it reads a column"));
        }
        let columns = vec![Arc::new(NullArray::new(rows)) as ArrayRef; width];
        self.expression.evaluate(&columns, rows).map_err(|cause| fails(&cause))
    }

    /// Its value for each row. A row for which it fails, as on an overflow, is a violation and gets a null.
    pub fn evaluate(&self, layout: &TableLayout, columns: &[ArrayRef], violations: &mut Vec<Violation>) -> ArrayRef {
        let rows = columns[0].len();
        let (mut parts, mut left) = (Vec::new(), vec![(0, rows)]);
        while let Some((first, count)) = left.pop() {
            let part: Vec<_> = columns.iter().map(|column| column.slice(first, count)).collect();
            match self.expression.evaluate(&part, count) {
                Ok(values) if count == rows => return values,
                Ok(values) => parts.push(values),
                Err(_) if count > 1 => left.extend([(first + count / 2, count - count / 2), (first, count / 2)]),
                Err(cause) => {
                    let what = format!("makes {self} fail ({cause})");
                    violations.extend((count == 1).then(|| self.violation(layout, columns, first, &what)));
                    parts.push(new_null_array(&self.result, count));
                }
            }
        }
        concat(&parts.iter().map(AsRef::as_ref).collect::<Vec<_>>()).expect("the parts have one type, and fit a batch")
    }

    /// Finds the rows for which a condition is not true. As in Delta, and unlike in standard SQL, null is a violation.
    pub fn check(&self, layout: &TableLayout, columns: &[ArrayRef], violations: &mut Vec<Violation>) {
        let holds = self.evaluate(layout, columns, violations);
        let holds = holds.as_boolean();
        if holds.true_count() < holds.len() {
            let rows = holds.iter().enumerate().filter(|(_, holds)| *holds != Some(true));
            violations.extend(rows.map(|(row, _)| self.violation(layout, columns, row, &format!("violates {self}"))));
        }
    }

    /// The values of the generated column `at`. Those that it has already must be equal to them, or be null.
    pub fn generate(
        &self,
        layout: &TableLayout,
        at: usize,
        columns: &[ArrayRef],
        violations: &mut Vec<Violation>,
    ) -> ArrayRef {
        let values = self.evaluate(layout, columns, violations);
        self.compare(layout, (at, &values), columns, |row| columns[at].is_valid(row), violations);
        let nulls = (0..values.len()).filter(|row| !layout.table.field(at).is_nullable() && values.is_null(*row));
        let what = format!("gets a null from {self}, which is NOT NULL,");
        violations.extend(nulls.map(|row| self.violation(layout, columns, row, &what)));
        values
    }

    /// Finds those of the rows that `is_compared` whose column `at` differs from the `values` that the rule gives.
    pub fn compare(
        &self,
        layout: &TableLayout,
        (at, values): (usize, &ArrayRef),
        columns: &[ArrayRef],
        is_compared: impl Fn(usize) -> bool,
        violations: &mut Vec<Violation>,
    ) {
        let order = make_comparator(&canonical(&columns[at]), &canonical(values), SortOptions::default());
        let differs = |row: &usize| is_compared(*row) && !order.as_ref().is_ok_and(|order| order(*row, *row).is_eq());
        violations.extend((0..values.len()).filter(differs).map(|row| {
            let what = format!("has {} where {self} gives {}", show(&columns[at], row), show(values, row));
            self.violation(layout, columns, row, &what)
        }));
    }

    fn violation(&self, layout: &TableLayout, columns: &[ArrayRef], row: usize, what: &str) -> Violation {
        let values = layout.describe_values(self.columns().iter().copied(), columns, row);
        Violation { row, cause: if values.is_empty() { what.into() } else { format!("{what} with {values}") } }
    }
}
