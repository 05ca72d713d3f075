//! Finds the text of an expression's number, and rewrites the expressions that turn a number into text or compare it.

use std::cell::Cell;

use arrow::datatypes::DataType;
use datafusion_common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion_common::{Column, DFSchema, Result, ScalarValue, plan_err};
use datafusion_expr::{BinaryExpr, Expr, ExprSchemable, Operator, cast, lit};
use differential_deltalake_connectors::text_column;

use crate::expression::Expression;
use crate::functions::{conditional::TWO_TEXTS, find};
use crate::syntax::planned_call;
use crate::types::{is_fractional, standard};

/// The most expression nodes that one plan node may gain. A text repeats its number's conditions, so each level of
/// nested conditions can double them.
const MAX_ADDED_NODES: usize = 200_000;

pub fn no_text() -> Expr {
    lit(ScalarValue::Utf8(None))
}

/// `value` where `condition` holds, and null elsewhere.
pub fn when(condition: Expr, value: Expr) -> Result<Expr> {
    planned_call("case", vec![condition, value])
}

/// Fails where `is_ambiguous` holds, with the name of the column and its two texts. Elsewhere it is `otherwise`.
pub fn fail_if(is_ambiguous: Expr, name: String, [text, other]: [Expr; 2], otherwise: Expr) -> Result<Expr> {
    planned_call("case", vec![is_ambiguous, planned_call(TWO_TEXTS, vec![lit(name), text, other])?, otherwise])
}

/// Rewrites expressions over one schema.
pub struct TextRewriter<'a> {
    schema: &'a DFSchema,
    added_nodes: Cell<usize>,
}

impl<'a> TextRewriter<'a> {
    pub fn new(schema: &'a DFSchema) -> Self {
        Self { schema, added_nodes: Cell::new(0) }
    }

    pub fn is_string(&self, expr: &Expr) -> bool {
        expr.get_type(self.schema).is_ok_and(|own| own.is_string())
    }

    fn copy(&self, expr: &Expr) -> Result<Expr> {
        expr.apply(|_| {
            self.added_nodes.update(|count| count + 1);
            Ok(TreeNodeRecursion::Continue)
        })?;
        if self.added_nodes.get() > MAX_ADDED_NODES {
            return plan_err!(
                "conditions on `{}` are nested too deeply, unless it is cast to double or string",
                self.name(expr)
            );
        }
        Ok(expr.clone())
    }

    fn text_of_column(&self, column: &Column) -> Option<Expr> {
        let text = Column::new(column.relation.clone(), text_column(&column.name));
        let is_pair = self.schema.field(self.schema.maybe_index_of_column(&text)?).data_type().is_nested();
        if is_pair { planned_call("get_field", vec![text.into(), lit("c1")]).ok() } else { Some(text.into()) }
    }

    /// For messages, the name of a column whose text an expression has.
    pub fn name(&self, expr: &Expr) -> String {
        let columns = expr.column_refs().into_iter().filter(|column| self.text_of_column(column).is_some());
        let name = columns.map(|column| column.name.as_str()).min().unwrap_or_default();
        name.rsplit(crate::statement::GENERATED).next().unwrap_or(name).into()
    }

    /// The text of a fractional number that may come unchanged from a file.
    pub fn text(&self, expr: &Expr) -> Result<Option<Expr>> {
        let (name, arguments) = match expr {
            Expr::Column(column) => return Ok(self.text_of_column(column)),
            Expr::Alias(alias) => return self.text(&alias.expr),
            Expr::ScalarFunction(call) => (call.name(), &call.args),
            _ => return Ok(None),
        };
        // The arguments of a CASE are any operand, pairs of a condition and a result, and any last result.
        let is_result = |at: usize| match name {
            "case" => at % 2 == 1 || at + 1 == arguments.len(),
            "case of" => at > 0 && (at.is_multiple_of(2) || at + 1 == arguments.len()),
            "nvl2" => at > 0,
            "nullif" => at == 0,
            _ => ["coalesce", "greatest", "ifnull", "least", "nvl", "value"].contains(&name),
        };
        let texts = arguments.iter().enumerate().map(|(at, own)| if is_result(at) { self.text(own) } else { Ok(None) });
        let texts = texts.collect::<Result<Vec<_>>>()?;
        if texts.iter().all(Option::is_none) || !is_fractional(&expr.get_type(self.schema)?) {
            return Ok(None);
        }
        // A function with conditions chooses among the texts as among the numbers. For any other, the text is that of
        // the first argument that equals its result.
        let has_conditions = ["case", "case of", "nvl2"].contains(&name);
        let mut parts = if has_conditions { Vec::new() } else { vec![self.copy(expr)?] };
        for (at, (argument, text)) in arguments.iter().zip(texts).enumerate() {
            if has_conditions != is_result(at) {
                parts.push(self.copy(argument)?);
            }
            if is_result(at) {
                parts.push(self.text_or_string(argument, text)?.unwrap_or_else(no_text));
            }
        }
        planned_call(if has_conditions { name } else { "case of" }, parts).map(Some)
    }

    fn text_or_string(&self, expr: &Expr, text: Option<Expr>) -> Result<Option<Expr>> {
        Ok(if text.is_none() && self.is_string(expr) { Some(self.copy(expr)?) } else { text })
    }

    /// A number that has a text becomes a string. Any other value stays as it is.
    pub fn as_text(&self, value: Expr) -> Result<Expr> {
        match self.text(&value)? {
            Some(text) => planned_call("coalesce", vec![text, cast(value, DataType::Utf8)]),
            None => Ok(value),
        }
    }

    pub fn rewrite(&self, expr: Expr) -> Result<Expr> {
        self.condition(expr, false)
    }

    /// If the condition `joins`, two numbers' texts are compared too. In one row, two columns are compared as numbers.
    pub fn condition(&self, expr: Expr, joins: bool) -> Result<Expr> {
        let rewrite = |expr| self.check_comparison(self.use_texts(expr)?, joins).map(Transformed::yes);
        Ok(expr.transform_up(rewrite)?.data)
    }

    /// Replaces the operands that the expression would cast to text.
    fn use_texts(&self, mut expr: Expr) -> Result<Expr> {
        let operands: Vec<&mut Expr> = match &mut expr {
            Expr::Cast(own) if own.field.data_type().is_string() => vec![&mut own.expr],
            Expr::TryCast(own) if own.field.data_type().is_string() => vec![&mut own.expr],
            Expr::Like(own) | Expr::SimilarTo(own) => vec![&mut own.expr, &mut own.pattern],
            Expr::BinaryExpr(BinaryExpr { left, op, right }) if op.to_string().contains('~') => vec![left, right],
            Expr::ScalarFunction(call) => {
                let positions = self.text_parameters(call.func.name(), &call.args)?;
                let arguments = call.args.iter_mut().enumerate();
                arguments.filter(|(at, _)| positions.contains(at)).map(|(_, argument)| argument).collect()
            }
            _ => Vec::new(),
        };
        for operand in operands {
            *operand = self.as_text(std::mem::take(operand))?;
        }
        Ok(expr)
    }

    /// The positions of the fractional arguments that a function casts to text, found by binding it.
    fn text_parameters(&self, name: &str, arguments: &[Expr]) -> Result<Vec<usize>> {
        let mut has_text = false;
        for argument in arguments {
            has_text = has_text || self.text(argument)?.is_some();
        }
        let Some(function) = find(name).filter(|_| has_text) else { return Ok(Vec::new()) };
        let placeholder = |(at, argument): (usize, &Expr)| match argument {
            Expr::Literal(value, _) => Ok(Expression::literal(value.clone())),
            other => Ok(Expression::column(at, standard(&other.get_type(self.schema)?))),
        };
        let placeholders = arguments.iter().enumerate().map(placeholder).collect::<Result<_>>()?;
        // A call that cannot be bound is refused later, when its constants have been folded.
        Ok(function.apply(placeholders).map(|call| call.columns_cast_to_text()).unwrap_or_default())
    }

    /// Makes a test for equality fail where the numbers are equal and their texts differ.
    fn check_comparison(&self, expr: Expr, joins: bool) -> Result<Expr> {
        use Operator::{Eq, IsDistinctFrom, IsNotDistinctFrom, NotEq};
        let (value, others): (&Expr, Vec<&Expr>) = match &expr {
            Expr::BinaryExpr(BinaryExpr { left, op: Eq | NotEq | IsDistinctFrom | IsNotDistinctFrom, right }) => {
                (left, vec![right])
            }
            Expr::InList(list) => (&list.expr, list.list.iter().collect()),
            Expr::ScalarFunction(call) => match (call.name(), &call.args[..]) {
                ("nullif", [value, other]) => (value, vec![other]),
                ("case of", [value, branches @ ..]) => (value, branches.chunks_exact(2).map(|own| &own[0]).collect()),
                _ => return Ok(expr),
            },
            _ => return Ok(expr),
        };
        let (text, mut numbers, mut texts, mut named) = (self.text(value)?, Vec::new(), Vec::new(), value);
        for other in others {
            let other_text = self.text(other)?;
            let string = match (&text, &other_text) {
                (Some(_), Some(_)) if joins => None,
                (Some(_), None) if self.is_string(other) => Some((other, value)),
                (None, Some(_)) if self.is_string(value) => Some((value, other)),
                _ => continue,
            };
            if let Some((string, number)) = string {
                named = number;
                if joins && string.any_column_refs() {
                    return plan_err!(
                        "a join compares text with the fractional numbers of `{}`, so 1.1 would equal '1.10'; write \
                         `CAST(… AS string)` on both sides to keep the two apart, or `CAST(… AS double)` to make them one",
                        self.name(number)
                    );
                }
            }
            numbers.push(self.copy(other)?);
            texts.extend(self.text_or_string(other, other_text)?);
        }
        let Some(text) = self.text_or_string(value, text)?.filter(|_| !numbers.is_empty()) else { return Ok(expr) };
        let pairs = numbers.iter().zip(&texts).flat_map(|(number, text)| [number.clone(), text.clone()]);
        let other = planned_call("case of", [self.copy(value)?].into_iter().chain(pairs).collect())?;
        let is_ambiguous = self.copy(value)?.in_list(numbers, false).and(text.clone().in_list(texts, true));
        let name = self.name(named);
        // An equality must stay a conjunct to become a join's key.
        if matches!(expr, Expr::BinaryExpr(BinaryExpr { op: Eq | IsNotDistinctFrom, .. })) {
            return Ok(expr.and(fail_if(is_ambiguous, name, [text, other], lit(true))?));
        }
        fail_if(is_ambiguous, name, [text, other], expr)
    }
}
