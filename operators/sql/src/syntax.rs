//! Turns operators and other special syntax into calls of our functions, so that our type rules apply to them.

use std::ops::ControlFlow;

use arrow::datatypes::{DataType, Field, FieldRef, TimeUnit};
use datafusion_common::{Column, DFSchema, Result, TableReference, plan_datafusion_err, plan_err};
use datafusion_expr::planner::{ExprPlanner, PlannerResult, RawBinaryExpr, RawDictionaryExpr, TypePlanner};
use datafusion_expr::{Expr, ExprSchemable, ScalarUDF, lit};
use differential_deltalake_core::row::schema::{TIMESTAMP_NTZ, timestamp};
use sqlparser::ast::{self, BinaryOperator, ExactNumberInfo, VisitorMut};

use differential_deltalake_expressions::functions::find;
use differential_deltalake_expressions::types::MAX_PRECISION;

/// Plans the syntax for which DataFusion has a planner hook.
#[derive(Debug)]
pub struct SyntaxPlanner;

/// A call of one of our functions, as the planner would build it.
pub fn planned_call(name: &str, arguments: Vec<Expr>) -> Result<Expr> {
    let function = find(name).ok_or_else(|| plan_datafusion_err!("{name} is not supported"))?;
    Ok(ScalarUDF::from(function).call(arguments))
}

fn planned<T>(name: &str, arguments: Vec<Expr>) -> Result<PlannerResult<T>> {
    planned_call(name, arguments).map(PlannerResult::Planned)
}

impl ExprPlanner for SyntaxPlanner {
    fn plan_binary_op(&self, mut expr: RawBinaryExpr, schema: &DFSchema) -> Result<PlannerResult<RawBinaryExpr>> {
        use BinaryOperator::{Eq, Gt, GtEq, Lt, LtEq, NotEq, Spaceship};
        // Comparisons stay DataFusion's, so that it finds the keys of joins. It refuses a boolean beside text.
        if matches!(expr.op, Eq | NotEq | Lt | LtEq | Gt | GtEq | Spaceship) {
            let text = match (expr.left.get_type(schema), expr.right.get_type(schema)) {
                (Ok(DataType::Boolean), Ok(right)) if right.is_string() => Some(&mut expr.right),
                (Ok(left), Ok(DataType::Boolean)) if left.is_string() => Some(&mut expr.left),
                _ => None,
            };
            if let Some(text) = text {
                *text = datafusion_expr::cast(std::mem::take(text), DataType::Boolean);
            }
        }
        let name = match expr.op {
            BinaryOperator::Xor | BinaryOperator::PGBitwiseXor => "^".into(),
            ref other => other.to_string(),
        };
        match find(&name) {
            Some(_) => planned(&name, vec![expr.left, expr.right]),
            None => Ok(PlannerResult::Original(expr)),
        }
    }

    /// A field's name ignores letter case too.
    fn plan_compound_identifier(
        &self,
        field: &Field,
        table: Option<&TableReference>,
        path: &[String],
    ) -> Result<PlannerResult<Vec<Expr>>> {
        let root = Expr::Column(Column::new(table.cloned(), field.name()));
        planned("get_field", [root].into_iter().chain(path.iter().map(lit)).collect())
    }

    fn plan_position(&self, arguments: Vec<Expr>) -> Result<PlannerResult<Vec<Expr>>> {
        planned("strpos", arguments)
    }

    fn plan_extract(&self, arguments: Vec<Expr>) -> Result<PlannerResult<Vec<Expr>>> {
        planned("date_part", arguments)
    }

    fn plan_substring(&self, arguments: Vec<Expr>) -> Result<PlannerResult<Vec<Expr>>> {
        planned("substr", arguments)
    }

    fn plan_overlay(&self, arguments: Vec<Expr>) -> Result<PlannerResult<Vec<Expr>>> {
        planned("overlay", arguments)
    }

    fn plan_struct_literal(&self, arguments: Vec<Expr>, is_named: bool) -> Result<PlannerResult<Vec<Expr>>> {
        planned(if is_named { "named_struct" } else { "struct" }, arguments)
    }

    fn plan_dictionary_literal(
        &self,
        expr: RawDictionaryExpr,
        _: &DFSchema,
    ) -> Result<PlannerResult<RawDictionaryExpr>> {
        planned("named_struct", expr.keys.into_iter().zip(expr.values).flat_map(<[_; 2]>::from).collect())
    }
}

impl TypePlanner for SyntaxPlanner {
    fn plan_type_field(&self, written: &ast::DataType) -> Result<Option<FieldRef>> {
        use ast::DataType::*;
        use ast::TimezoneInfo::{Tz, WithTimeZone};
        let data_type = match written {
            Timestamp(_, Tz | WithTimeZone) => timestamp(),
            Timestamp(places, _) | Datetime(places) | TimestampNtz(places) => match places {
                Some(0) => DataType::Timestamp(TimeUnit::Second, None),
                Some(1..=3) => DataType::Timestamp(TimeUnit::Millisecond, None),
                _ => TIMESTAMP_NTZ,
            },
            Decimal(ExactNumberInfo::None) | Numeric(ExactNumberInfo::None) => DataType::Decimal128(18, 3),
            Decimal(ExactNumberInfo::Precision(digits) | ExactNumberInfo::PrecisionAndScale(digits, _))
            | Numeric(ExactNumberInfo::Precision(digits) | ExactNumberInfo::PrecisionAndScale(digits, _))
                if *digits > MAX_PRECISION.into() =>
            {
                return plan_err!("{written} is not supported: a decimal has at most {MAX_PRECISION} digits");
            }
            Decimal(ExactNumberInfo::PrecisionAndScale(_, ..0))
            | Numeric(ExactNumberInfo::PrecisionAndScale(_, ..0)) => {
                return plan_err!("{written} is not supported: a decimal's scale is not negative");
            }
            _ => return Ok(None),
        };
        Ok(Some(Field::new("", data_type, true).into()))
    }
}

/// Rewrites, before planning, the syntax for which DataFusion has no hook.
pub struct SyntaxRewriter;

pub fn call(name: &str, arguments: impl IntoIterator<Item = ast::Expr>) -> ast::Expr {
    let args = arguments.into_iter().map(|argument| ast::FunctionArg::Unnamed(argument.into())).collect();
    ast::Expr::Function(ast::Function {
        name: ast::Ident::with_quote('"', name).into(),
        uses_odbc_syntax: false,
        parameters: ast::FunctionArguments::None,
        args: ast::FunctionArguments::List(ast::FunctionArgumentList {
            duplicate_treatment: None,
            args,
            clauses: vec![],
        }),
        filter: None,
        null_treatment: None,
        over: None,
        within_group: Vec::new(),
    })
}

pub fn arguments_mut(function: &mut ast::Function) -> impl Iterator<Item = &mut ast::Expr> {
    let all = if let ast::FunctionArguments::List(list) = &mut function.args { &mut list.args[..] } else { &mut [] };
    all.iter_mut().filter_map(|argument| match argument {
        ast::FunctionArg::Unnamed(ast::FunctionArgExpr::Expr(own)) => Some(own),
        _ => None,
    })
}

pub fn take(expr: &mut ast::Expr) -> ast::Expr {
    std::mem::replace(expr, ast::Expr::value(ast::Value::Null))
}

/// The parser reads `a >> b & c` as `a >> (b & c)`, and Spark and DuckDB as `(a >> b) & c`.
fn shift(left: Box<ast::Expr>, op: BinaryOperator, right: Box<ast::Expr>) -> ast::Expr {
    match *right {
        ast::Expr::BinaryOp { left: count, op: BinaryOperator::BitwiseAnd, right: mask } => {
            ast::Expr::BinaryOp { left: shift(left, op, count).into(), op: BinaryOperator::BitwiseAnd, right: mask }
        }
        _ => ast::Expr::BinaryOp { left, op, right },
    }
}

pub fn text_literal(text: &str) -> ast::Expr {
    ast::Expr::value(ast::Value::SingleQuotedString(text.into()))
}

/// Whether an expression is a literal, with or without a sign.
fn is_literal(expr: &ast::Expr) -> bool {
    match expr {
        ast::Expr::UnaryOp { expr, .. } => is_literal(expr),
        other => matches!(other, ast::Expr::Value(_)),
    }
}

/// Turns `root.a[i].b` into calls. Any other access is left for DataFusion to refuse.
fn get_fields(mut root: ast::Expr, access_chain: Vec<ast::AccessExpr>) -> ast::Expr {
    for access in access_chain {
        root = match (root, access) {
            (ast::Expr::Identifier(first), ast::AccessExpr::Dot(ast::Expr::Identifier(name))) => {
                ast::Expr::CompoundIdentifier(vec![first, name])
            }
            (root, ast::AccessExpr::Dot(ast::Expr::Identifier(name))) => {
                call("get_field", [root, text_literal(&name.value)])
            }
            (root, ast::AccessExpr::Subscript(ast::Subscript::Index { index })) => call("[]", [root, index]),
            (root, other) => ast::Expr::CompoundFieldAccess { root: root.into(), access_chain: vec![other] },
        };
    }
    root
}

impl VisitorMut for SyntaxRewriter {
    type Break = ();

    fn post_visit_expr(&mut self, expr: &mut ast::Expr) -> ControlFlow<()> {
        use BinaryOperator::{PGBitwiseShiftLeft, PGBitwiseShiftRight};
        *expr = match take(expr) {
            // This also avoids DataFusion's typing of CASE, whose time doubles with each level of nesting.
            ast::Expr::Case { operand, conditions, else_result, .. } => {
                let name = if operand.is_some() { "case of" } else { "case" };
                let branches = conditions.into_iter().flat_map(|branch| [branch.condition, branch.result]);
                call(
                    name,
                    operand.map(|operand| *operand).into_iter().chain(branches).chain(else_result.map(|last| *last)),
                )
            }
            ast::Expr::AtTimeZone { timestamp, time_zone } => call("at time zone", [*timestamp, *time_zone]),
            ast::Expr::BinaryOp { left, op: op @ (PGBitwiseShiftLeft | PGBitwiseShiftRight), right } => {
                shift(left, op, right)
            }
            ast::Expr::RLike { negated, expr, pattern, .. } => {
                let test = call("regexp_like", [*expr, *pattern]);
                if negated { ast::Expr::UnaryOp { op: ast::UnaryOperator::Not, expr: test.into() } } else { test }
            }
            // `INTERVAL (n) DAY` becomes `n * INTERVAL '1' DAY`.
            ast::Expr::Interval(mut interval) if interval.leading_field.is_some() && !is_literal(&interval.value) => {
                let count = std::mem::replace(&mut *interval.value, text_literal("1"));
                call("*", [count, ast::Expr::Interval(interval)])
            }
            ast::Expr::Array(array) => call("array", array.elem),
            ast::Expr::Map(map) => call("map", map.entries.into_iter().flat_map(|entry| [*entry.key, *entry.value])),
            ast::Expr::CompoundFieldAccess { root, access_chain } => get_fields(*root, access_chain),
            other => other,
        };
        ControlFlow::Continue(())
    }

    fn post_visit_query(&mut self, query: &mut ast::Query) -> ControlFlow<()> {
        mark_values(&mut query.body);
        ControlFlow::Continue(())
    }
}

/// Wraps the items of VALUES in the identity function, so that any cast around one must have come from the planner.
fn mark_values(body: &mut ast::SetExpr) {
    match body {
        ast::SetExpr::Values(values) => {
            let items = values.rows.iter_mut().flat_map(|row| row.iter_mut());
            for item in items.filter(|item| !matches!(item, ast::Expr::Value(_))) {
                *item = call("value", [take(item)]);
            }
        }
        ast::SetExpr::SetOperation { left, right, .. } => {
            mark_values(left);
            mark_values(right);
        }
        _ => {}
    }
}
