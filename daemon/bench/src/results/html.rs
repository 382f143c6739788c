//! Results as one page, with a bar chart for each figure. It has no script, and loads nothing.

use html_escape::encode_text as text;

use super::{Figure, Results, Row, heading};

const STYLE: &str = include_str!("report.css");

impl Results {
    pub fn to_html(&self) -> String {
        let names = self.figure_names();
        let headings =
            String::from_iter(names.iter().map(|name| format!("<th>{}</th>", text(&heading(name)))));
        let rows = String::from_iter(self.rows.iter().map(|row| self.table_row(row, &names)));
        let charts = String::from_iter(names.iter().map(|name| self.chart(name)));
        let details = String::from_iter(self.rows.iter().map(details));
        let (kind, conclusion) = (text(&self.kind), text(self.conclusion.as_deref().unwrap_or_default()));
        format!(
            "<!doctype html>\n<html lang=en><meta charset=utf-8><meta name=viewport content=\"width=device-width\">\n\
             <title>numaserve {kind}</title><style>{STYLE}</style>\n<h1>numaserve {kind}</h1><p>{conclusion}</p>\n\
             <div class=wide><table><tr><th>settings</th>{headings}<th>remarks</th></tr>\n{rows}</table></div>\n\
             <div class=charts>{charts}</div>\n<h2>To repeat a row</h2><dl>{details}</dl></html>\n"
        )
    }

    fn class(&self, row: &Row) -> &'static str {
        if self.winner.as_ref() == Some(&row.id) { "winner" } else { "other" }
    }

    fn table_row(&self, row: &Row, names: &[&str]) -> String {
        let cell = |name: &&str| {
            format!("<td class=number>{}</td>", row.figure(name).map(Figure::to_string).unwrap_or_default())
        };
        let (class, cells) = (self.class(row), String::from_iter(names.iter().map(cell)));
        format!(
            "<tr class={class}><td>{}</td>{cells}<td>{}</td></tr>\n",
            text(&row.settings),
            text(&row.remark())
        )
    }

    /// The whiskers reach one deviation to each side.
    fn chart(&self, name: &str) -> String {
        let bars = || self.rows.iter().filter_map(|row| Some((row, row.figure(name)?)));
        let reach = |figure: &Figure, sign: f64| figure.value + sign * figure.deviation.unwrap_or(0.0);
        let scale = 100.0 / bars().map(|(_, figure)| reach(figure, 1.0)).fold(1e-9, f64::max);
        let bar = |(row, figure): (&Row, &Figure)| {
            let [from, width, to] = [-1.0, 0.0, 1.0].map(|sign| scale * reach(figure, sign).max(0.0));
            format!(
                "<div class={}><span>{}</span><b>{figure}</b><svg height=12><rect width=\"{width:.1}%\" height=12 />\
                 <line x1=\"{from:.1}%\" x2=\"{to:.1}%\" y1=6 y2=6 /></svg></div>\n",
                self.class(row),
                text(&row.settings),
            )
        };
        format!(
            "<figure><figcaption>{}</figcaption>{}</figure>\n",
            text(&heading(name)),
            String::from_iter(bars().map(bar))
        )
    }
}

fn details(Row { id, settings, command, facts, runtime, repetitions, .. }: &Row) -> String {
    let about = format!(
        "{id}: {repetitions} rounds on {} ({}), Linux {}, numaserve {}, runtime {runtime}",
        facts.host, facts.cpu, facts.kernel, facts.numaserve
    );
    format!("<dt>{}</dt><dd>{}<br><code>{}</code></dd>\n", text(settings), text(&about), text(command))
}
