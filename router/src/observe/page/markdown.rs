//! A model's Markdown as HTML that can neither run nor fetch anything.

use axum::http::StatusCode;
use pulldown_cmark::{Alignment, CodeBlockKind, Event, LinkType, Options, Parser, Tag, TagEnd, html};

use crate::error::ApiError;

const MOST_BYTES: usize = 256 << 10;
/// The parser fills up a table's short rows, so a few bytes can ask for very many cells.
const MOST_CELLS: usize = 1 << 16;

pub(crate) fn render_markdown(bytes: &[u8]) -> Result<String, ApiError> {
    if bytes.len() > MOST_BYTES {
        let message = format!("the text is over the limit of {} KiB", MOST_BYTES >> 10);
        return Err(ApiError::client(StatusCode::PAYLOAD_TOO_LARGE, message));
    }
    Ok(render(&String::from_utf8_lossy(bytes)))
}

fn render(markdown: &str) -> String {
    let pipes = markdown.split(['\n', '\r']).map(|line| line.matches('|').count());
    let mut options = Options::ENABLE_STRIKETHROUGH;
    options.set(Options::ENABLE_TABLES, pipes.clone().count() * pipes.max().unwrap_or(0) <= MOST_CELLS);
    let mut addresses = Vec::new();
    let defuse = |event| match event {
        Event::Html(text) | Event::InlineHtml(text) => Some(Event::Text(text)),
        Event::Start(Tag::HtmlBlock | Tag::CodeBlock(_)) => {
            Some(Event::Start(Tag::CodeBlock(CodeBlockKind::Indented)))
        }
        Event::End(TagEnd::HtmlBlock) => Some(Event::End(TagEnd::CodeBlock)),
        // A browser looks up a link's host before any click, so an address is only shown.
        Event::Start(Tag::Link { link_type, dest_url, .. } | Tag::Image { link_type, dest_url, .. }) => {
            addresses
                .push(Some(dest_url).filter(|_| !matches!(link_type, LinkType::Autolink | LinkType::Email)));
            None
        }
        Event::End(TagEnd::Link | TagEnd::Image) => {
            Some(Event::Text(format!(" ({})", addresses.pop()??).into()))
        }
        // The page's policy forbids the styles that would align columns.
        Event::Start(Tag::Table(columns)) => {
            Some(Event::Start(Tag::Table(vec![Alignment::None; columns.len()])))
        }
        Event::SoftBreak => Some(Event::HardBreak),
        other => Some(other),
    };
    let mut output = String::new();
    html::push_html(&mut output, Parser::new_ext(markdown, options).filter_map(defuse));
    output
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn markup_is_rendered_and_addresses_and_html_stay_text() {
        for (markdown, html) in [
            ("**a** `<b>`", "<p><strong>a</strong> <code>&lt;b&gt;</code></p>\n"),
            ("```\"onclick=x\n<i>", "<pre><code>&lt;i&gt;</code></pre>\n"),
            ("a <img src=x>", "<p>a &lt;img src=x&gt;</p>\n"),
            ("<script>x</script>", "<pre><code>&lt;script&gt;x&lt;/script&gt;</code></pre>\n"),
            ("[![a](//b)](javascript:c) <http://d>", "<p>a (//b) (javascript:c) http://d</p>\n"),
        ] {
            assert_eq!(render(markdown), html);
        }
    }

    #[test]
    fn neither_a_long_text_nor_a_table_of_short_rows_is_expanded() {
        let table =
            |size: usize| format!("{}\n{}\n{}", "|a".repeat(size), "|-".repeat(size), "b\n".repeat(size));
        assert!(render(&table(3)).starts_with("<table>"));
        assert!(render(&table(500)).len() < 10_000);
        assert!(render_markdown(&[b'a'; MOST_BYTES + 1]).is_err());
    }
}
