//! A model's Markdown as HTML that can neither run nor fetch anything.

use pulldown_cmark::{Alignment, CodeBlockKind, Event, LinkType, Options, Parser, Tag, TagEnd, html};

/// The parser's time is linear, and this much takes it a few milliseconds.
pub(super) const MOST_BYTES: usize = 256 << 10;

pub(super) fn render(markdown: &str) -> String {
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
    html::push_html(
        &mut output,
        Parser::new_ext(markdown, Options::ENABLE_TABLES | Options::ENABLE_STRIKETHROUGH).filter_map(defuse),
    );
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
}
