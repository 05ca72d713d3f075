//! Parses an expression with Spark's quotes, escapes and suffixes of numbers.

use datafusion_common::{Result, plan_datafusion_err, plan_err};
use sqlparser::ast::Expr;
use sqlparser::dialect::Dialect;
use sqlparser::keywords::Keyword::{DISTINCT, FROM, IS, NOT};
use sqlparser::parser::{Parser, ParserError};
use sqlparser::tokenizer::{Token, Tokenizer};

/// The most tokens, apart from the items of lists. This bounds the depth of the syntax tree.
const MAX_TOKENS: usize = 2000;

/// The parser's own dialect for Spark knows no escapes in strings.
#[derive(Debug)]
struct SparkDialect;

impl Dialect for SparkDialect {
    fn is_delimited_identifier_start(&self, letter: char) -> bool {
        letter == '`'
    }

    fn is_identifier_start(&self, letter: char) -> bool {
        letter.is_ascii_alphabetic() || letter == '_'
    }

    fn is_identifier_part(&self, letter: char) -> bool {
        letter.is_ascii_alphanumeric() || letter == '_'
    }

    fn supports_string_literal_backslash_escape(&self) -> bool {
        true
    }

    fn require_interval_qualifier(&self) -> bool {
        true
    }

    fn supports_long_type_as_bigint(&self) -> bool {
        true
    }

    /// The parser would take all of `b AND c` as the right side of `a IS DISTINCT FROM b AND c`.
    fn parse_infix(&self, parser: &mut Parser, left: &Expr, precedence: u8) -> Option<Result<Expr, ParserError>> {
        let node = match () {
            () if parser.parse_keywords(&[IS, DISTINCT, FROM]) => Expr::IsDistinctFrom,
            () if parser.parse_keywords(&[IS, NOT, DISTINCT, FROM]) => Expr::IsNotDistinctFrom,
            () => return None,
        };
        Some(parser.parse_subexpr(precedence).map(|right| node(Box::new(left.clone()), Box::new(right))))
    }
}

/// The strings of the result keep their escapes, and the numbers their suffixes.
pub fn parse(sql: &str) -> Result<Expr> {
    let unreadable = |cause: &dyn std::fmt::Display| plan_datafusion_err!("it cannot be read: {cause}");
    let mut tokens = Vec::new();
    for token in Tokenizer::new(&SparkDialect, sql).with_unescape(false).tokenize().map_err(|e| unreadable(&e))? {
        match (tokens.last_mut(), &token) {
            (Some(Token::Number(digits, _)), Token::Word(suffix)) => digits.push_str(&suffix.to_string()),
            _ => tokens.push(token),
        }
    }
    let is_item = |token: &&Token| {
        matches!(token, Token::Comma | Token::Number(..) | Token::SingleQuotedString(_) | Token::Whitespace(_))
    };
    if tokens.len() - tokens.iter().filter(is_item).count() > MAX_TOKENS {
        return plan_err!("it has more than {MAX_TOKENS} words");
    }
    let mut parser = Parser::new(&SparkDialect).with_tokens(tokens);
    let parsed = parser.parse_expr().and_then(|parsed| parser.expect_token(&Token::EOF).map(|_| parsed));
    parsed.map_err(|cause| unreadable(&cause))
}

/// The value of a string literal, given the text between its quotes.
pub fn unescape(written: &str, quote: char) -> Result<String> {
    let (mut text, mut rest) = (String::new(), written.chars());
    while let Some(letter) = rest.next() {
        match (letter, (letter == '\\').then(|| rest.next()).flatten()) {
            // Spark's versions differ on it.
            (_, None) if letter == quote => return plan_err!("a doubled quote is not supported, but \\{quote} is"),
            (_, None) => text.push(letter),
            (_, Some('n')) => text.push('\n'),
            (_, Some('r')) => text.push('\r'),
            (_, Some('t')) => text.push('\t'),
            (_, Some(kept @ ('%' | '_'))) => text.extend(['\\', kept]),
            (_, Some(code @ ('0'..='9' | 'b' | 'u' | 'U' | 'Z'))) => {
                return plan_err!("the escape \\{code} is not supported");
            }
            (_, Some(other)) => text.push(other),
        }
    }
    Ok(text)
}
