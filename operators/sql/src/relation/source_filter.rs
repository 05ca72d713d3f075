//! The condition that all rows meet which a query takes from an input, written as a Delta source's filter.

use arrow::array::AsArray;
use arrow::datatypes::DataType;
use datafusion_expr::{BinaryExpr, Expr, Operator as Comparison};
use differential_deltalake_expressions::bind::bind;
use differential_deltalake_expressions::casts::convert;
use differential_deltalake_expressions::types::{compared, digits};

use super::{Named, Operator, Origin, Relation, RelationalPlan};

type Columns<'a> = &'a [Named<String>];

impl RelationalPlan {
    pub fn source_filter(&self, input: usize) -> Option<String> {
        let mut reads = Vec::new();
        for relation in self.shared.iter().chain([&self.root]) {
            find_reads(relation, input, &[], &mut reads);
        }
        joined(reads.into_iter().collect::<Option<Vec<_>>>()?, "OR")
    }
}

/// `conditions` are those of the filters directly above `relation`.
fn find_reads(relation: &Relation, input: usize, conditions: &[&Expr], reads: &mut Vec<Option<String>>) {
    match &relation.operator {
        Operator::Read(origin, columns) if *origin == Origin::Input(input) => {
            reads.push(joined(conditions.iter().filter_map(|own| implied(own, columns)).collect(), "AND"));
        }
        Operator::Filter(own) => {
            find_reads(&relation.inputs[0], input, &Vec::from_iter(own.iter().chain(conditions.iter().copied())), reads)
        }
        _ => relation.inputs.iter().for_each(|own| find_reads(own, input, &[], reads)),
    }
}

fn joined(parts: Vec<String>, word: &str) -> Option<String> {
    (!parts.is_empty()).then(|| format!("({})", parts.join(&format!(" {word} "))))
}

/// A filter that is true wherever `condition` is.
fn implied(condition: &Expr, columns: Columns) -> Option<String> {
    use Comparison::*;
    let compare = |name: &Expr, operator: Comparison, value: &Expr| {
        let (name, data_type) = source_column(name, columns)?;
        Some(format!("{name} {operator} {}", literal(value, data_type)?))
    };
    match condition {
        Expr::BinaryExpr(BinaryExpr { left, op, right }) => match op {
            And => joined([left, right].into_iter().filter_map(|own| implied(own, columns)).collect(), "AND"),
            Or => joined(vec![implied(left, columns)?, implied(right, columns)?], "OR"),
            Eq | Lt | LtEq | Gt | GtEq => compare(left, *op, right).or_else(|| compare(right, op.swap()?, left)),
            _ => None,
        },
        Expr::Between(own) if !own.negated => {
            joined(vec![compare(&own.expr, GtEq, &own.low)?, compare(&own.expr, LtEq, &own.high)?], "AND")
        }
        Expr::InList(own) if !own.negated => {
            joined(own.list.iter().map(|value| compare(&own.expr, Eq, value)).collect::<Option<_>>()?, "OR")
        }
        Expr::IsNull(name) => Some(format!("{} IS NULL", source_column(name, columns)?.0)),
        _ => None,
    }
}

fn source_column<'a>(expr: &Expr, columns: Columns<'a>) -> Option<(String, &'a DataType)> {
    let name = &expr.try_as_col()?.name;
    let (field, source) = columns.iter().find(|(field, _)| field.name() == name)?;
    (!field.data_type().is_nested()).then(|| (format!("\"{}\"", source.replace('"', "\"\"")), field.data_type()))
}

/// A constant as text, if comparing it in the column's type gives what the query's comparison gives.
fn literal(value: &Expr, column: &DataType) -> Option<String> {
    let value = bind(value, &datafusion_common::DFSchema::empty()).ok()?.as_literal()?.to_array().ok()?;
    let common = compared([column, value.data_type()]).ok()?;
    let is_exact = digits(&common).is_some() && digits(column).is_some() && !value.data_type().is_string();
    if !is_exact && (common != *column || !(column.is_string() || column.is_temporal())) {
        return None;
    }
    let value = convert(&value, &common).ok()?;
    let own = convert(&value, column).ok().filter(|own| convert(own, &common).is_ok_and(|back| *back == *value))?;
    let text = convert(&own, &DataType::Utf8).ok()?;
    Some(format!("'{}'", text.as_string::<i32>().iter().next()??.replace('\'', "''")))
}
