//! A source's row filter: comparisons of columns with literals, with SQL's syntax and null semantics.

use arrow::array::{ArrayRef, BooleanArray, RecordBatch, Scalar, StringArray};
use arrow::compute::kernels::cmp;
use arrow::compute::{and_kleene, is_not_null, is_null, or_kleene};
use arrow::datatypes::{DataType, Fields};
use arrow::error::ArrowError;
use differential_deltalake_core::error::{Error, Result, bail, error};
use differential_deltalake_core::row::floats::canonical;
use differential_deltalake_core::row::schema::type_name;
use differential_deltalake_core::row::table_layout::find_all;
use differential_deltalake_core::row::text;
use sqlparser::ast::{BinaryOperator, Expr, UnaryOperator, Value};
use sqlparser::dialect::GenericDialect;
use sqlparser::parser::Parser;
use sqlparser::tokenizer::Token;

/// The longest filter, in bytes. The syntax tree of a longer one could overflow the stack when it is dropped.
const MAX_FILTER_BYTES: usize = 32 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Comparison {
    Equal,
    NotEqual,
    Less,
    AtMost,
    Greater,
    AtLeast,
}

/// A parsed filter. It has no NOT, as negations are pushed down to the comparisons. A column is a position in the
/// fields that the filter was parsed for.
#[derive(Clone, Debug)]
pub enum Filter {
    All(Vec<Filter>),
    Any(Vec<Filter>),
    Compare(usize, Comparison, ArrayRef),
    IsNull(usize, bool),
}

impl Comparison {
    /// This comparison with its operands swapped, and this comparison negated.
    fn variants(self) -> (Self, Self) {
        use Comparison::*;
        match self {
            Equal => (Equal, NotEqual),
            NotEqual => (NotEqual, Equal),
            Less => (Greater, AtLeast),
            AtMost => (AtLeast, Greater),
            Greater => (Less, AtMost),
            AtLeast => (AtMost, Less),
        }
    }
}

fn unsupported(part: &Expr) -> Error {
    error!(
        Options,
        "the filter cannot use `{part}`; compare columns with literals by =, <>, <, <=, >, >=, IN, BETWEEN and IS NULL, \
         joined by AND, OR and NOT, and put text in single quotes"
    )
}

impl Filter {
    pub fn parse(condition: &str, fields: &Fields) -> Result<Self> {
        if condition.len() > MAX_FILTER_BYTES {
            bail!(
                Options,
                "the filter is longer than {MAX_FILTER_BYTES} bytes; join with a collection of the values instead"
            );
        }
        let parsed = Parser::new(&GenericDialect).try_with_sql(condition).and_then(|mut parser| {
            let expression = parser.parse_expr()?;
            parser.expect_token(&Token::EOF).map(|_| expression)
        });
        Self::of(
            &parsed.map_err(|cause| error!(Options(cause), "the filter is no SQL condition ({cause}); correct it"))?,
            false,
            fields,
        )
    }

    fn join(parts: Vec<Self>, all: bool) -> Self {
        if all { Self::All(parts) } else { Self::Any(parts) }
    }

    fn of(expression: &Expr, not: bool, fields: &Fields) -> Result<Self> {
        use Comparison::*;
        let compare = |left: &Expr, comparison: Comparison, right: &Expr, not: bool| {
            let comparison = if not { comparison.variants().1 } else { comparison };
            let (name, comparison, value) = match left {
                Expr::Identifier(_) => (left, comparison, right),
                _ => (right, comparison.variants().0, left),
            };
            let at = column(name, fields)
                .map_err(|error| if matches!(name, Expr::Identifier(_)) { error } else { unsupported(expression) })?;
            Ok(Self::Compare(at, comparison, literal(value, at, fields)?))
        };
        match expression {
            Expr::Nested(inner) => Self::of(inner, not, fields),
            Expr::UnaryOp { op: UnaryOperator::Not, expr } => Self::of(expr, !not, fields),
            Expr::BinaryOp { op: joiner @ (BinaryOperator::And | BinaryOperator::Or), .. } => {
                // A long run of ANDs or ORs is a left-deep tree, so walk it without recursion.
                let (mut parts, mut rest) = (Vec::new(), expression);
                while let Expr::BinaryOp { left, op, right } = rest
                    && op == joiner
                {
                    parts.push(Self::of(right, not, fields)?);
                    rest = left;
                }
                parts.push(Self::of(rest, not, fields)?);
                Ok(Self::join(parts, (*joiner == BinaryOperator::And) != not))
            }
            Expr::BinaryOp { left, op, right } => {
                let comparison = match op {
                    BinaryOperator::Eq => Equal,
                    BinaryOperator::NotEq => NotEqual,
                    BinaryOperator::Lt => Less,
                    BinaryOperator::LtEq => AtMost,
                    BinaryOperator::Gt => Greater,
                    BinaryOperator::GtEq => AtLeast,
                    _ => return Err(unsupported(expression)),
                };
                compare(left, comparison, right, not)
            }
            Expr::InList { expr, list, negated } => {
                let parts = list.iter().map(|value| compare(expr, Equal, value, not != *negated));
                Ok(Self::join(parts.collect::<Result<_>>()?, not != *negated))
            }
            Expr::Between { expr, negated, low, high } => {
                let not = not != *negated;
                Ok(Self::join(vec![compare(expr, AtLeast, low, not)?, compare(expr, AtMost, high, not)?], !not))
            }
            Expr::IsNull(name) => Ok(Self::IsNull(column(name, fields)?, !not)),
            Expr::IsNotNull(name) => Ok(Self::IsNull(column(name, fields)?, not)),
            Expr::Identifier(_) => compare(expression, Equal, &Expr::value(Value::Boolean(true)), not),
            Expr::Value(value) if let Value::Boolean(holds) = value.value => Ok(Self::join(Vec::new(), holds != not)),
            other => Err(unsupported(other)),
        }
    }

    /// The columns that it reads.
    pub fn columns(&self) -> Vec<usize> {
        match self {
            Self::All(parts) | Self::Any(parts) => parts.iter().flat_map(Self::columns).collect(),
            Self::Compare(at, ..) | Self::IsNull(at, _) => vec![*at],
        }
    }

    pub fn evaluate(&self, batch: &RecordBatch) -> Result<BooleanArray, ArrowError> {
        let constant = |value| BooleanArray::from(vec![value; batch.num_rows()]);
        match self {
            Self::All(parts) => {
                parts.iter().try_fold(constant(true), |all, part| and_kleene(&all, &part.evaluate(batch)?))
            }
            Self::Any(parts) => {
                parts.iter().try_fold(constant(false), |any, part| or_kleene(&any, &part.evaluate(batch)?))
            }
            Self::IsNull(at, true) => is_null(batch.column(*at)),
            Self::IsNull(at, false) => is_not_null(batch.column(*at)),
            Self::Compare(at, comparison, value) => {
                let kernel = match comparison {
                    Comparison::Equal => cmp::eq,
                    Comparison::NotEqual => cmp::neq,
                    Comparison::Less => cmp::lt,
                    Comparison::AtMost => cmp::lt_eq,
                    Comparison::Greater => cmp::gt,
                    Comparison::AtLeast => cmp::gt_eq,
                };
                kernel(&canonical(batch.column(*at)), &Scalar::new(value))
            }
        }
    }
}

fn column(name: &Expr, fields: &Fields) -> Result<usize> {
    let Expr::Identifier(name) = name else { return Err(unsupported(name)) };
    Ok(find_all(fields, "filter", std::slice::from_ref(&name.value))?[0])
}

/// A literal in the type of the column that it is compared with.
fn literal(literal: &Expr, at: usize, fields: &Fields) -> Result<ArrayRef> {
    let (sign, value) = match literal {
        Expr::UnaryOp { op: UnaryOperator::Minus, expr } => ("-", &**expr),
        other => ("", other),
    };
    let value = match value {
        Expr::Value(value) => &value.value,
        Expr::TypedString(typed) => &typed.value.value,
        _ => return Err(unsupported(literal)),
    };
    let (name, data_type) = (fields[at].name(), fields[at].data_type());
    let text = match value {
        Value::SingleQuotedString(text) if sign.is_empty() => Some(text.clone()),
        Value::Number(digits, _) if data_type.is_numeric() => Some(format!("{sign}{digits}")),
        Value::Boolean(value) if *data_type == DataType::Boolean => Some(value.to_string()),
        Value::Null => bail!(Options, "the filter compares `{name}` with NULL, which never holds; use IS NULL"),
        _ => None,
    };
    let parsed = text.and_then(|text| text::parse(&StringArray::from(vec![text]), data_type, false).ok());
    parsed.map(|parsed| canonical(&parsed)).ok_or_else(|| {
        error!(
            Options,
            "the filter compares `{name}`, which is {}, with {literal}; give a literal of that type",
            type_name(data_type)
        )
    })
}
