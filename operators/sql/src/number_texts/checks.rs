//! The checks that stop a query in which two texts of one number would count as equal.

use datafusion_common::tree_node::{Transformed, TreeNode};
use datafusion_common::{DataFusionError, Result, plan_err};
use datafusion_expr::{BinaryExpr, Expr, Operator, lit};

use super::expressions::TextRewriter;
use crate::syntax::planned_call;
use differential_deltalake_expressions::functions::TWO_TEXTS;

/// Two texts of one number, in the rows for which `condition` holds.
pub struct Ambiguity {
    pub condition: Expr,
    pub column: String,
    pub texts: [Expr; 2],
}

impl Ambiguity {
    /// An expression that fails in those rows, and is `otherwise` in the rest.
    pub fn fail_or(self, otherwise: Expr) -> Result<Expr> {
        let [text, other] = self.texts;
        let failure = planned_call(TWO_TEXTS, vec![lit(self.column), text, other])?;
        planned_call("case", vec![self.condition, failure, otherwise])
    }
}

/// Whether an expression has one of these checks.
pub fn is_check(expr: &Expr) -> bool {
    expr.exists(|node| Ok(matches!(node, Expr::ScalarFunction(call) if call.name() == TWO_TEXTS)))
        .is_ok_and(|found| found)
}

/// The values that decide whether two structs that the query builds are equal, or else the value itself.
pub fn fields_of(value: &Expr) -> Vec<&Expr> {
    match value {
        Expr::Alias(alias) => fields_of(&alias.expr),
        Expr::ScalarFunction(call) if ["named_struct", "row", "struct"].contains(&call.name()) => {
            call.args.iter().flat_map(fields_of).collect()
        }
        other => vec![other],
    }
}

/// Makes each test for equality fail where the numbers are equal and their texts differ.
///
/// A check is built from operands that have no checks yet, so that nested ones do not multiply.
pub fn with_checks(expr: Expr, texts: &TextRewriter, is_of_join: bool) -> Result<Expr> {
    use Operator::{Eq, IsDistinctFrom, IsNotDistinctFrom, NotEq};
    let mut ambiguities = Vec::new();
    let mut compare = |value: &Expr, others: Vec<&Expr>, is_any: bool| {
        let others: Vec<_> = others.into_iter().map(fields_of).collect();
        for (at, value) in fields_of(value).into_iter().enumerate() {
            let others = others.iter().filter_map(|fields| fields.get(at).copied());
            ambiguities.extend(ambiguity(texts, value, others, is_any, is_of_join)?);
        }
        Ok::<_, DataFusionError>(())
    };
    match &expr {
        Expr::BinaryExpr(BinaryExpr { left, op: Eq | NotEq | IsDistinctFrom | IsNotDistinctFrom, right }) => {
            compare(left, vec![right], false)?
        }
        Expr::InList(list) => compare(&list.expr, list.list.iter().collect(), true)?,
        Expr::ScalarFunction(call) => match (call.name(), &call.args[..]) {
            ("nullif", [value, other]) => compare(value, vec![other], false)?,
            ("case of", [value, rest @ ..]) => {
                compare(value, rest.chunks_exact(2).map(|own| &own[0]).collect(), false)?
            }
            _ => {}
        },
        _ => {}
    }
    // An equality must stay a conjunct to become a join's key.
    let is_equality = matches!(expr, Expr::BinaryExpr(BinaryExpr { op: Eq | IsNotDistinctFrom, .. }));
    let expr = expr.map_children(|child| with_checks(child, texts, is_of_join).map(Transformed::yes))?.data;
    ambiguities.into_iter().try_fold(expr, |expr, ambiguity| {
        if is_equality { Ok(expr.and(ambiguity.fail_or(lit(true))?)) } else { ambiguity.fail_or(expr) }
    })
}

/// Where the first of `others` that equals `value` has another text. With `is_any`, where all that equal it have.
fn ambiguity<'a>(
    rewriter: &TextRewriter,
    value: &'a Expr,
    others: impl Iterator<Item = &'a Expr>,
    is_any: bool,
    is_of_join: bool,
) -> Result<Option<Ambiguity>> {
    let (text, mut numbers, mut texts, mut named) = (rewriter.fraction_text(value)?, Vec::new(), Vec::new(), value);
    for other in others {
        let other_text = rewriter.fraction_text(other)?;
        let string;
        (named, string) = match (&text, &other_text) {
            (Some(_), Some(_)) => (value, None),
            (Some(_), None) if rewriter.is_string(other) => (value, Some(other)),
            (None, Some(_)) if rewriter.is_string(value) => (other, Some(value)),
            _ => continue,
        };
        if is_of_join && string.is_some_and(Expr::any_column_refs) {
            return plan_err!(
                "a join compares text with the fractional numbers of `{}`, so 1.1 would equal '1.10'; write \
                 `CAST(… AS string)` on both sides to keep the two apart, or `TRY_CAST(… AS double)` to make them one",
                rewriter.name(named)
            );
        }
        numbers.push(rewriter.copy(other)?);
        texts.extend(rewriter.text_or_string(other, other_text)?);
    }
    if numbers.is_empty() {
        return Ok(None);
    }
    let Some(text) = rewriter.text_or_string(value, text)? else { return Ok(None) };
    let pairs = numbers.iter().zip(&texts).flat_map(|(number, text)| [number.clone(), text.clone()]);
    let first = planned_call("case of", [rewriter.copy(value)?].into_iter().chain(pairs).collect())?;
    let condition = match is_any {
        true => rewriter.copy(value)?.in_list(numbers, false).and(rewriter.copy(&text)?.in_list(texts, true)),
        false => rewriter.copy(&text)?.not_eq(rewriter.copy(&first)?),
    };
    Ok(Some(Ambiguity { condition, column: rewriter.name(named), texts: [text, first] }))
}
