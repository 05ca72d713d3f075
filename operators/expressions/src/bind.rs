//! Binds DataFusion's expressions, whose names are already resolved, to our typed and executable ones.

use std::sync::Arc;

use arrow::array::AsArray;
use arrow::compute::{is_null, not};
use arrow::datatypes::DataType;
use datafusion_common::{DFSchema, Result, ScalarValue, plan_datafusion_err, plan_err};
use datafusion_expr::{BinaryExpr, Expr, Operator};

use crate::casts::{cast, try_cast};
use crate::comparison::{between, compare, is_in};
use crate::expression::Expression;
use crate::functions::{self, ScalarFunction, matching, operators};
use crate::types::standard;

/// Limits the recursion of evaluation. One operator in the query may take several levels, because of its casts.
const MAX_DEPTH: usize = 1024;

/// Converts a value to the [`standard`] type of its kind.
pub fn standardized(value: Expression) -> Result<Expression> {
    let data_type = standard(value.data_type());
    cast(value, &data_type)
}

pub fn condition(value: Expression) -> Result<Expression> {
    match value.data_type() {
        DataType::Boolean | DataType::Null => cast(value, &DataType::Boolean),
        number if number.is_numeric() => cast(value, &DataType::Boolean),
        other => plan_err!("a condition must be a boolean, and this one is {other}"),
    }
}

pub fn null_test(value: Expression) -> Expression {
    Expression::of_arrays(vec![value], DataType::Boolean, |values| Ok(Arc::new(is_null(&values[0])?))).infallible()
}

pub fn inverted(value: Expression, inverts: bool) -> Expression {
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
        Expr::Cast(node) => cast(of(&node.expr)?, node.field.data_type()).and_then(standardized),
        Expr::TryCast(node) => try_cast(of(&node.expr)?, node.field.data_type()).and_then(standardized),
        Expr::Negative(value) => operators::negate(of(value)?),
        Expr::Not(value) => Ok(inverted(condition(of(value)?)?, true)),
        Expr::IsNull(value) => Ok(null_test(of(value)?)),
        Expr::IsNotNull(value) => Ok(inverted(null_test(of(value)?), true)),
        Expr::IsTrue(value) => is(value, Some(true), false),
        Expr::IsNotTrue(value) => is(value, Some(true), true),
        Expr::IsFalse(value) => is(value, Some(false), false),
        Expr::IsNotFalse(value) => is(value, Some(false), true),
        Expr::IsUnknown(value) => is(value, None, false),
        Expr::IsNotUnknown(value) => is(value, None, true),
        Expr::Between(node) => {
            Ok(inverted(between(vec![of(&node.expr)?, of(&node.low)?, of(&node.high)?])?, node.negated))
        }
        Expr::InList(node) => {
            let arguments = [&*node.expr].into_iter().chain(&node.list).map(of).collect::<Result<_>>()?;
            Ok(inverted(is_in(arguments)?, node.negated))
        }
        Expr::Like(node) => {
            let test = matching::like(of(&node.expr)?, of(&node.pattern)?, node.escape_char, node.case_insensitive)?;
            Ok(inverted(test, node.negated))
        }
        Expr::SimilarTo(node) => {
            let pattern = of(&node.pattern)?;
            if node.escape_char.is_some() || pattern.as_text().is_some_and(|pattern| pattern.contains('%')) {
                return plan_err!(
                    "SIMILAR TO takes a regular expression, so `%` and ESCAPE need LIKE, or `.*` and `\\`"
                );
            }
            Ok(inverted(matching::matches_whole(of(&node.expr)?, pattern)?, node.negated))
        }
        Expr::BinaryExpr(BinaryExpr { left, op, right }) => binary(of(left)?, *op, of(right)?),
        Expr::ScalarFunction(call) => {
            let function = functions::find(call.name())
                .ok_or_else(|| plan_datafusion_err!("the function {} is not supported", call.name()))?;
            apply_as_planned(&function, &call.args, call.args.iter().map(of).collect::<Result<_>>()?)
        }
        other => plan_err!("{other} is not supported here"),
    }?;
    if bound.depth() > MAX_DEPTH { plan_err!("an expression is too deep") } else { Ok(bound) }
}

/// Applies a function, and gives the result the type that the planner found for it.
///
/// A type can depend on a literal argument, as that of `day + INTERVAL '1' DAY` does. The planner sees only the
/// literals that are `written`, whereas `arguments` also has folded constants such as `2 * INTERVAL '1' DAY`.
fn apply_as_planned(function: &ScalarFunction, written: &[Expr], arguments: Vec<Expression>) -> Result<Expression> {
    let pairs = || written.iter().map(|expr| matches!(expr, Expr::Literal(..))).zip(&arguments);
    if pairs().all(|(is_written, argument)| is_written || argument.as_literal().is_none()) {
        return function.apply(arguments);
    }
    let placeholders = pairs().map(|(is_written, argument)| match argument.as_literal() {
        Some(literal) if is_written => Expression::literal(literal.clone()),
        _ => Expression::column(0, argument.data_type().clone()),
    });
    match function.apply(placeholders.collect()) {
        Ok(planned) => cast(function.apply(arguments)?, planned.data_type()),
        // The function needs the constant, so the planner has no type to agree with.
        Err(_) => function.apply(arguments),
    }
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
