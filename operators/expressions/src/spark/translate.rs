//! Turns the syntax tree of a Spark SQL expression into a typed expression.

use std::collections::BTreeSet;

use arrow::array::AsArray;
use arrow::compute::{is_null, nullif};
use arrow::datatypes::{DataType, Fields, IntervalMonthDayNano};
use datafusion_common::{Result, ScalarValue, plan_datafusion_err, plan_err};
use datafusion_expr::Operator;
use differential_deltalake_core::row::schema::{position, timestamp};
use sqlparser::ast::{
    BinaryOperator, CastKind, CeilFloorKind, DateTimeField, Expr, Function, FunctionArg, FunctionArgExpr,
    FunctionArguments, Ident, Interval, UnaryOperator, Value,
};

use super::coercion::{cast, data_type, unify};
use super::functions::{apply, call};
use super::{numbers, parse, patterns};
use crate::bind::{inverted, null_test};
use crate::calendar::MICROS_PER_SECOND;
use crate::comparison::{between, compare, is_in};
use crate::expression::Expression;
use crate::functions::{exactly, operators};

const MAX_DEPTH: usize = 128;

pub struct Translator<'a> {
    fields: &'a Fields,
    depth: usize,
    pub columns: BTreeSet<usize>,
    /// Whether the expression reads the current time, from a column after all `fields`.
    pub reads_clock: bool,
}

fn unsupported<T>(what: impl std::fmt::Display) -> Result<T> {
    plan_err!("{} is not supported", what.to_string().chars().take(100).collect::<String>())
}

/// The digits of a number literal, with its sign.
fn written_number(expr: &Expr) -> Option<String> {
    match expr {
        Expr::Value(value) if matches!(value.value, Value::Number(..)) => Some(value.to_string()),
        Expr::UnaryOp { op: UnaryOperator::Minus, expr } if matches!(**expr, Expr::Value(_)) => {
            written_number(expr).map(|digits| format!("-{digits}"))
        }
        Expr::Nested(inner) => written_number(inner),
        _ => None,
    }
}

fn literal(value: &Value) -> Result<Expression> {
    Ok(match value {
        Value::SingleQuotedString(text) => Expression::literal(parse::unescape(text, '\'')?),
        Value::DoubleQuotedString(text) => Expression::literal(parse::unescape(text, '"')?),
        Value::Boolean(truth) => Expression::literal(*truth),
        Value::Null => Expression::literal(ScalarValue::Null),
        other => return unsupported(other),
    })
}

/// A whole number of one unit.
fn interval(written: &Interval) -> Option<Expression> {
    let count: i32 = written.value.to_string().trim_matches('\'').parse().ok()?;
    let unit = written.leading_field.as_ref().filter(|_| written.last_field.is_none())?.to_string();
    let seconds = |length: i64| Some((0, 0, i64::from(count).checked_mul(length * MICROS_PER_SECOND * 1000)?));
    let (months, days, nanos) = match unit.trim_end_matches('S') {
        "YEAR" => (count.checked_mul(12)?, 0, 0),
        "MONTH" => (count, 0, 0),
        "DAY" => (0, count, 0),
        "HOUR" => seconds(3600)?,
        "MINUTE" => seconds(60)?,
        "SECOND" => seconds(1)?,
        _ => return None,
    };
    Some(Expression::literal(ScalarValue::IntervalMonthDayNano(Some(IntervalMonthDayNano::new(months, days, nanos)))))
}

impl<'a> Translator<'a> {
    pub fn new(fields: &'a Fields) -> Self {
        Self { fields, depth: 0, columns: BTreeSet::new(), reads_clock: false }
    }

    pub fn translate(&mut self, expr: &Expr) -> Result<Expression> {
        if self.depth == MAX_DEPTH {
            return plan_err!("it is nested more than {MAX_DEPTH} deep");
        }
        self.depth += 1;
        let translated = match expr {
            _ if let Some(digits) = written_number(expr) => numbers::literal(&digits),
            Expr::BinaryOp { left, op, right } => self.binary(left, op, right),
            _ => self.predicate(expr),
        };
        self.depth -= 1;
        translated
    }

    fn all<'e>(&mut self, exprs: impl IntoIterator<Item = &'e Expr>) -> Result<Vec<Expression>> {
        exprs.into_iter().map(|expr| self.translate(expr)).collect()
    }

    fn condition(&mut self, expr: &Expr) -> Result<Expression> {
        match self.translate(expr)? {
            value if matches!(value.data_type(), DataType::Boolean | DataType::Null) => cast(value, &DataType::Boolean),
            _ => unsupported(format_args!("{expr} as a condition")),
        }
    }

    /// The operands of arithmetic or a comparison.
    fn operands(&mut self, exprs: &[&Expr]) -> Result<Vec<Expression>> {
        let values = self.all(exprs.iter().copied())?;
        let has_decimal = values.iter().any(|value| value.data_type().is_decimal());
        let typed = |(value, expr): (_, &&Expr)| match written_number(expr) {
            Some(_) if has_decimal => numbers::as_short_decimal(value),
            _ => Ok(value),
        };
        values.into_iter().zip(exprs).map(typed).collect()
    }

    fn comparison(&mut self, left: &Expr, operator: Operator, right: &Expr) -> Result<Expression> {
        // Spark cannot parse `a IS NULL = b`.
        if matches!(left, Expr::IsNull(_) | Expr::IsNotNull(_) | Expr::InList { .. } | Expr::Between { .. }) {
            return unsupported(format_args!("comparing {left} without parentheses"));
        }
        let [left, right] = exactly(unify(self.operands(&[left, right])?)?)?;
        compare(left, operator, right)
    }

    fn binary(&mut self, left: &Expr, operator: &BinaryOperator, right: &Expr) -> Result<Expression> {
        use BinaryOperator::*;
        let comparison = match operator {
            And | Or => return Ok(Expression::logic(*operator == Or, self.condition(left)?, self.condition(right)?)),
            Plus | Minus | Multiply | Divide | Modulo => {
                let [left, right] = exactly(self.operands(&[left, right])?)?;
                return numbers::arithmetic(left, &operator.to_string(), right);
            }
            // The parser binds `||` more tightly than Spark does.
            StringConcat if !matches!(right, Expr::BinaryOp { .. }) => {
                return apply("concat", self.all([left, right])?);
            }
            Eq => Operator::Eq,
            NotEq => Operator::NotEq,
            Lt => Operator::Lt,
            LtEq => Operator::LtEq,
            Gt => Operator::Gt,
            GtEq => Operator::GtEq,
            Spaceship => Operator::IsNotDistinctFrom,
            other => return unsupported(format_args!("the operator {other}")),
        };
        self.comparison(left, comparison, right)
    }

    fn predicate(&mut self, expr: &Expr) -> Result<Expression> {
        let (test, negated) = match expr {
            Expr::UnaryOp { op: UnaryOperator::Not, expr } => (self.condition(expr)?, true),
            Expr::IsNull(value) | Expr::IsNotNull(value) => {
                (null_test(self.translate(value)?), matches!(expr, Expr::IsNotNull(_)))
            }
            Expr::IsTrue(value) | Expr::IsNotTrue(value) | Expr::IsFalse(value) | Expr::IsNotFalse(value) => {
                let truth = Expression::literal(matches!(expr, Expr::IsTrue(_) | Expr::IsNotTrue(_)));
                let test = compare(self.condition(value)?, Operator::IsNotDistinctFrom, truth)?;
                (test, matches!(expr, Expr::IsNotTrue(_) | Expr::IsNotFalse(_)))
            }
            Expr::IsDistinctFrom(left, right) | Expr::IsNotDistinctFrom(left, right) => {
                (self.comparison(left, Operator::IsDistinctFrom, right)?, matches!(expr, Expr::IsNotDistinctFrom(..)))
            }
            Expr::Between { expr, negated, low, high } => {
                (between(unify(self.operands(&[expr, low, high])?)?)?, *negated)
            }
            Expr::InList { expr, list, negated } => {
                (is_in(unify(self.all([&**expr].into_iter().chain(list))?)?)?, *negated)
            }
            Expr::Like { negated, any: false, expr: text, pattern, escape_char: None }
            | Expr::ILike { negated, any: false, expr: text, pattern, escape_char: None } => {
                let ignores_case = matches!(expr, Expr::ILike { .. });
                (patterns::like(self.translate(text)?, self.translate(pattern)?, ignores_case)?, *negated)
            }
            Expr::RLike { negated, expr, pattern, .. } => (apply("rlike", self.all([&**expr, &**pattern])?)?, *negated),
            other => return self.value(other),
        };
        Ok(inverted(test, negated))
    }

    fn value(&mut self, expr: &Expr) -> Result<Expression> {
        const WHOLE: CeilFloorKind = CeilFloorKind::DateTimeField(DateTimeField::NoDateTime);
        match expr {
            Expr::Nested(inner) => self.translate(inner),
            Expr::Identifier(name) => self.column(std::slice::from_ref(name)),
            Expr::CompoundIdentifier(names) => self.column(names),
            Expr::Value(value) => literal(&value.value),
            Expr::TypedString(typed) => cast(literal(&typed.value.value)?, &data_type(&typed.data_type)?),
            Expr::Interval(written) if let Some(interval) = interval(written) => Ok(interval),
            Expr::UnaryOp { op: UnaryOperator::Minus, expr } => operators::negate(self.translate(expr)?),
            Expr::Cast {
                kind: CastKind::Cast | CastKind::DoubleColon,
                expr,
                data_type: to,
                array: false,
                format: None,
            } => cast(self.translate(expr)?, &data_type(to)?),
            Expr::Case { operand, conditions, else_result, .. } => {
                let mut tests = Vec::new();
                for when in conditions {
                    tests.push(match operand {
                        Some(operand) if matches!(**operand, Expr::Identifier(_) | Expr::CompoundIdentifier(_)) => {
                            self.comparison(operand, Operator::Eq, &when.condition)?
                        }
                        Some(other) => return unsupported(format_args!("CASE {other} WHEN")),
                        None => self.condition(&when.condition)?,
                    });
                }
                let results = self.all(conditions.iter().map(|when| &when.result).chain(else_result.as_deref()))?;
                let mut tests = tests.into_iter();
                call(
                    "case",
                    unify(results)?.into_iter().flat_map(|then| tests.next().into_iter().chain([then])).collect(),
                )
            }
            Expr::Function(function) => self.function(function),
            Expr::Substring { expr, substring_from: Some(from), substring_for, .. } => {
                apply("substring", self.all([&**expr, &**from].into_iter().chain(substring_for.as_deref()))?)
            }
            Expr::Trim { expr, trim_where: None, trim_what: None, trim_characters: None } => {
                apply("trim", self.all([&**expr])?)
            }
            Expr::Floor { expr, field } if *field == WHOLE => apply("floor", self.all([&**expr])?),
            Expr::Ceil { expr, field } if *field == WHOLE => apply("ceil", self.all([&**expr])?),
            Expr::Extract { field, expr, .. }
                if let name @ ("year" | "quarter" | "month" | "day" | "hour" | "minute") =
                    &*field.to_string().to_lowercase() =>
            {
                apply(name, self.all([&**expr])?)
            }
            other => unsupported(other),
        }
    }

    fn function(&mut self, function: &Function) -> Result<Expression> {
        let mut arguments = Vec::new();
        match &function.args {
            _ if function.over.is_some() || function.filter.is_some() => return unsupported(function),
            FunctionArguments::None => {}
            FunctionArguments::List(list) if list.duplicate_treatment.is_none() && list.clauses.is_empty() => {
                for argument in &list.args {
                    let FunctionArg::Unnamed(FunctionArgExpr::Expr(expr)) = argument else {
                        return unsupported(function);
                    };
                    arguments.push(self.translate(expr)?);
                }
            }
            _ => return unsupported(function),
        }
        match &*function.name.to_string().to_lowercase() {
            name @ ("current_date" | "current_timestamp" | "now") if arguments.is_empty() => {
                self.reads_clock = true;
                let now = Expression::column(self.fields.len(), timestamp());
                if name == "current_date" { cast(now, &DataType::Date32) } else { Ok(now) }
            }
            name => apply(name, arguments),
        }
    }

    /// A column, or a field inside one.
    fn column(&mut self, names: &[Ident]) -> Result<Expression> {
        let find = |fields: &Fields, name: &Ident| {
            let at = position(fields, &name.value.replace("``", "`"));
            let at = at.ok_or_else(|| plan_datafusion_err!("there is no column `{}`", name.value))?;
            Result::<_>::Ok((at, fields[at].data_type().clone()))
        };
        let (at, data_type) = find(self.fields, &names[0])?;
        self.columns.insert(at);
        names[1..].iter().try_fold(Expression::column(at, data_type), |parent, name| {
            let DataType::Struct(fields) = parent.data_type() else { return unsupported(format_args!("`.{name}`")) };
            let (at, data_type) = find(fields, name)?;
            Ok(Expression::of_arrays(vec![parent], data_type, move |values| {
                Ok(nullif(values[0].as_struct().column(at), &is_null(&values[0])?)?)
            }))
        })
    }
}
