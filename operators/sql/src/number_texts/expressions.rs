//! Finds the text of an expression's number, and uses it wherever the number is turned into text.

use std::cell::Cell;

use arrow::datatypes::DataType;
use datafusion_common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion_common::{Column, DFSchema, Result, ScalarValue, plan_err};
use datafusion_expr::{BinaryExpr, Expr, ExprSchemable, cast, lit};
use differential_deltalake_connectors::text_column;

use crate::syntax::planned_call;
use differential_deltalake_expressions::expression::Expression;
use differential_deltalake_expressions::functions::find;
use differential_deltalake_expressions::types::standard;

/// The most expression nodes, other than literals, that one plan node may gain. A text repeats its number's conditions,
/// so each level of nested conditions can double them.
const MAX_ADDED_NODES: usize = 50_000;

pub fn no_text() -> Expr {
    lit(ScalarValue::Utf8(None))
}

/// `value` where `condition` holds, and null elsewhere.
pub fn when(condition: Expr, value: Expr) -> Result<Expr> {
    planned_call("case", vec![condition, value])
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

    pub fn is_fractional(&self, expr: &Expr) -> bool {
        expr.get_type(self.schema).is_ok_and(|own| own.is_numeric() && !own.is_integer())
    }

    pub fn is_string(&self, expr: &Expr) -> bool {
        expr.get_type(self.schema).is_ok_and(|own| own.is_string())
    }

    pub fn copy(&self, expr: &Expr) -> Result<Expr> {
        expr.apply(|node| {
            self.added_nodes.update(|count| count + usize::from(node.as_literal().is_none()));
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
        self.schema.has_column(&text).then(|| text.into())
    }

    /// For messages, the name of a column whose text an expression has.
    pub fn name(&self, expr: &Expr) -> String {
        let columns = expr.column_refs().into_iter().filter(|column| self.text_of_column(column).is_some());
        crate::relation::shown(columns.map(|column| column.name.as_str()).min().unwrap_or_default()).into()
    }

    /// The text of a number that may come unchanged from a file.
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
            "nvl2" | "if" | "iff" => at > 0,
            "nullif" => at == 0,
            _ => ["coalesce", "greatest", "ifnull", "least", "nvl", "value"].contains(&name),
        };
        let texts = arguments.iter().enumerate().map(|(at, own)| if is_result(at) { self.text(own) } else { Ok(None) });
        let texts = texts.collect::<Result<Vec<_>>>()?;
        if texts.iter().all(Option::is_none) || !expr.get_type(self.schema)?.is_numeric() {
            return Ok(None);
        }
        // A function with conditions chooses among the texts as among the numbers. For any other, the text is that of
        // the first argument that equals its result.
        let has_conditions = ["case", "case of", "if", "iff", "nvl2"].contains(&name);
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

    /// As [`Self::text`], if two texts of the number could mean different things. A folder's `07` and `7` cannot.
    pub fn fraction_text(&self, expr: &Expr) -> Result<Option<Expr>> {
        Ok(self.text(expr)?.filter(|_| self.is_fractional(expr)))
    }

    pub fn text_or_string(&self, expr: &Expr, text: Option<Expr>) -> Result<Option<Expr>> {
        Ok(if text.is_none() && self.is_string(expr) { Some(self.copy(expr)?) } else { text })
    }

    /// A number that has a text becomes a string. Any other value stays as it is.
    pub fn as_text(&self, value: Expr) -> Result<Expr> {
        match self.text(&value)? {
            Some(text) => planned_call("coalesce", vec![text, cast(value, DataType::Utf8)]),
            None => Ok(value),
        }
    }

    /// Gives each number that the expression would cast to text its own text.
    pub fn with_texts(&self, expr: Expr) -> Result<Expr> {
        Ok(expr.transform_up(|expr| self.use_texts(expr).map(Transformed::yes))?.data)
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

    /// The positions of the arguments that a function casts to text, found by binding it.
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
}
