//! The chart: a bar for each row whose target is a ratio to the best alternative.

use crate::contender::Contender::Sourcepin;
use crate::results::{Row, Target};

const WIDTH: f64 = 820.0;
const BARS_LEFT: f64 = 330.0;
const LONGEST_BAR: f64 = 330.0;
const LINE_HEIGHT: usize = 24;

pub fn draw(rows: &[&Row]) -> String {
    let bar = |row: &&Row| {
        let best = row.best_alternative()?;
        let ratio = row.ratio(Sourcepin, best)?;
        matches!(row.target, Some(Target::Ratio(_))).then_some(())?;
        Some((row.title.replace('`', ""), ratio, row.noise(), best.alternative()?))
    };
    let bars: Vec<_> = rows.iter().filter_map(bar).collect();
    let most = bars.iter().map(|(_, ratio, noise, _)| ratio * (1.0 + noise)).fold(1.0, f64::max);
    let x = |ratio: f64| BARS_LEFT + LONGEST_BAR * ratio.max(0.0) / most;

    let mut body = String::new();
    for (index, (title, ratio, noise, best)) in bars.iter().enumerate() {
        let (end, low, high) = (x(*ratio), x(ratio * (1.0 - noise)), x(ratio * (1.0 + noise)));
        let colour = if *ratio > 1.0 { "#e08a3c" } else { "#2f81d6" };
        body += &format!(
            "<g transform='translate(0 {})'><text x='{}' text-anchor='end'>{title}</text>\
             <path d='M{BARS_LEFT} -4H{end:.1}' stroke='{colour}' stroke-width='14'/>\
             <path d='M{low:.1} -4H{high:.1}' stroke='#222'/>\
             <text x='{}'>{ratio:.2}× {best}</text></g>\n",
            (index + 2) * LINE_HEIGHT,
            BARS_LEFT - 8.0,
            BARS_LEFT + LONGEST_BAR + 12.0,
        );
    }
    let (height, even) = ((bars.len() + 2) * LINE_HEIGHT, x(1.0));
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='{WIDTH}' height='{height}' \
         font-family='sans-serif' font-size='12' fill='#222'>\n\
         <rect width='100%' height='100%' fill='#fff'/>\n\
         <text x='16' y='20' font-weight='bold'>sourcepin's cost ÷ the best alternative's. \
         Shorter is better; the dashed line is a tie, and whiskers are the noise.</text>\n\
         {body}<path d='M{even:.1} 30V{height}' stroke='#222' stroke-dasharray='3'/>\n</svg>\n"
    )
}
