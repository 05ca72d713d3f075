//! From the planner's expressions, whose names are resolved, to typed ones.

use std::sync::Arc;

use arrow::array::AsArray;
use arrow::compute::{is_null, not};
use arrow::datatypes::DataType;
use datafusion_common::{DFSchema, Result, ScalarValue, plan_datafusion_err, plan_err};
use datafusion_expr::{BinaryExpr, Expr, Operator};

use crate::casts::{cast, try_cast};
use crate::comparison::{between, compare, is_in};
use crate::expression::Expression;
use crate::functions::{self, matching, operators};
use crate::types::standard;

/// Evaluation recurses as deep. An operator as it is written may take several levels, for its casts.
const DEEPEST: usize = 1024;

/// Converts a value to the [`standard`] type of its kind.
pub fn standardized(value: Expression) -> Result<Expression> {
    let data_type = standard(value.data_type());
    cast(value, &data_type)
}

pub fn condition(value: Expression) -> Result<Expression> {
    match value.data_type() {
        DataType::Boolean | DataType::Null => cast(value, &DataType::Boolean),
        other => plan_err!("a condition must be a boolean, and this one is {other}"),
    }
}

pub fn is_missing(value: Expression) -> Expression {
    Expression::of_arrays(vec![value], DataType::Boolean, |values| Ok(Arc::new(is_null(&values[0])?))).infallible()
}

fn inverted(value: Expression, inverts: bool) -> Expression {
    if !inverts {
        return value;
    }
    Expression::of_arrays(vec![value], DataType::Boolean, |values| Ok(Arc::new(not(values[0].as_boolean())?)))
        .infallible()
}

pub fn bind(expr: &Expr, input: &DFSchema) -> Result<Expression> {
    let of = |expr: &Expr| bind(expr, input);
    let is = |expr: &Expr, truth: Option<bool>, inverts| {
        let truth = Expression::literal(ScalarValue::Boolean(truth));
        compare(condition(of(expr)?)?, Operator::IsNotDistinctFrom, truth).map(|test| inverted(test, inverts))
    };
    let bound = match expr {
        Expr::Alias(alias) => of(&alias.expr),
        Expr::Column(column) => {
            let at = input.index_of_column(column)?;
            standardized(Expression::column(at, input.field(at).data_type().clone()))
        }
        Expr::Literal(value, _) => standardized(Expression::literal(value.clone())),
        Expr::Cast(own) => cast(of(&own.expr)?, own.field.data_type()).and_then(standardized),
        Expr::TryCast(own) => try_cast(of(&own.expr)?, own.field.data_type()).and_then(standardized),
        Expr::Negative(value) => operators::negate(of(value)?),
        Expr::Not(value) => Ok(inverted(condition(of(value)?)?, true)),
        Expr::IsNull(value) => Ok(is_missing(of(value)?)),
        Expr::IsNotNull(value) => Ok(inverted(is_missing(of(value)?), true)),
        Expr::IsTrue(value) => is(value, Some(true), false),
        Expr::IsNotTrue(value) => is(value, Some(true), true),
        Expr::IsFalse(value) => is(value, Some(false), false),
        Expr::IsNotFalse(value) => is(value, Some(false), true),
        Expr::IsUnknown(value) => is(value, None, false),
        Expr::IsNotUnknown(value) => is(value, None, true),
        Expr::Between(own) => Ok(inverted(between(vec![of(&own.expr)?, of(&own.low)?, of(&own.high)?])?, own.negated)),
        Expr::InList(own) => {
            let arguments = [&*own.expr].into_iter().chain(&own.list).map(of).collect::<Result<_>>()?;
            Ok(inverted(is_in(arguments)?, own.negated))
        }
        Expr::Like(own) => {
            let test = matching::like(of(&own.expr)?, of(&own.pattern)?, own.escape_char, own.case_insensitive)?;
            Ok(inverted(test, own.negated))
        }
        Expr::SimilarTo(own) => {
            let pattern = of(&own.pattern)?;
            if own.escape_char.is_some() || pattern.as_text().is_some_and(|pattern| pattern.contains('%')) {
                return plan_err!(
                    "SIMILAR TO takes a regular expression, so `%` and ESCAPE need LIKE, or `.*` and `\\`"
                );
            }
            Ok(inverted(matching::matches_whole(of(&own.expr)?, pattern)?, own.negated))
        }
        Expr::BinaryExpr(BinaryExpr { left, op, right }) => binary(of(left)?, *op, of(right)?),
        Expr::ScalarFunction(call) => {
            let function = functions::find(call.name())
                .ok_or_else(|| plan_datafusion_err!("the function {} is not supported", call.name()))?;
            function.apply(call.args.iter().map(of).collect::<Result<_>>()?)
        }
        other => plan_err!("{other} is not supported here"),
    }?;
    if bound.depth() > DEEPEST { plan_err!("an expression is too deep") } else { Ok(bound) }
}

/// The operators that give a boolean. The others are planned as functions.
fn binary(left: Expression, operator: Operator, right: Expression) -> Result<Expression> {
    use Operator::*;
    match operator {
        And | Or => Ok(Expression::logic(operator == Or, condition(left)?, condition(right)?)),
        Eq | NotEq | Lt | LtEq | Gt | GtEq | IsDistinctFrom | IsNotDistinctFrom => compare(left, operator, right),
        LikeMatch | NotLikeMatch | ILikeMatch | NotILikeMatch => {
            let test = matching::like(left, right, None, matches!(operator, ILikeMatch | NotILikeMatch))?;
            Ok(inverted(test, matches!(operator, NotLikeMatch | NotILikeMatch)))
        }
        RegexMatch | RegexNotMatch => Ok(inverted(matching::matches_whole(left, right)?, operator == RegexNotMatch)),
        RegexIMatch | RegexNotIMatch => {
            plan_err!("{operator} is not supported, but regexp_like(text, pattern, 'i') is")
        }
        other => plan_err!("the operator {other} is not supported"),
    }
}
