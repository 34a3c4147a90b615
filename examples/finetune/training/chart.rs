//! A picture of a run's losses, in characters.

const WIDTH: usize = 64;
const HEIGHT: usize = 12;

/// The steps that had been taken, and a loss.
pub type Point = (u64, f64);

/// A column shows the mean of its steps, which evens out the noise of a long run. `None` for fewer than two steps.
pub fn draw(training: &[Point], held_out: &[Point]) -> Option<String> {
    let [(first, _), .., (last, _)] = *training else { return None };
    let column_of =
        |step: u64| ((step.clamp(first, last) - first) * (WIDTH as u64 - 1) / (last - first).max(1)) as usize;
    let means = |points: &[Point]| {
        let mut sums = [(0.0, 0.0); WIDTH];
        for &(step, loss) in points.iter().filter(|(_, loss)| loss.is_finite()) {
            let (sum, count) = &mut sums[column_of(step)];
            (*sum, *count) = (*sum + loss, *count + 1.0);
        }
        sums.map(|(sum, count)| (count > 0.0).then(|| sum / count))
    };
    let series = [('.', joined(means(training))), ('*', means(training)), ('o', means(held_out))];
    let all = series.iter().flat_map(|(_, means)| means.iter().flatten().copied());
    let (low, high) = (all.clone().reduce(f64::min)?, all.reduce(f64::max)?);
    let line_height = (high - low).max(1e-3) / (HEIGHT - 1) as f64;
    let mut grid = [[' '; WIDTH]; HEIGHT];
    for (mark, means) in series {
        for (column, mean) in means.into_iter().enumerate() {
            if let Some(mean) = mean {
                grid[((high - mean) / line_height).round() as usize][column] = mark;
            }
        }
    }
    let mut lines =
        vec![format!("Loss by step (* training{}):", if held_out.is_empty() { "" } else { ", o held-out" })];
    for (index, marks) in grid.iter().enumerate() {
        lines.push(format!("{:8.4} |{}", high - index as f64 * line_height, String::from_iter(marks).trim_end()));
    }
    lines.push(format!("{:8} +{}", "", "-".repeat(WIDTH)));
    lines.push(format!("{:8}  {first:<half$}{last:>half$}", "", half = WIDTH / 2));
    Some(lines.join("\n"))
}

/// Fills the columns between a short run's steps along straight lines.
fn joined(mut columns: [Option<f64>; WIDTH]) -> [Option<f64>; WIDTH] {
    let known = Vec::from_iter(columns.iter().enumerate().filter_map(|(column, loss)| Some((column, (*loss)?))));
    for (&(left, from), &(right, to)) in known.iter().zip(known.iter().skip(1)) {
        for (index, column) in columns[left..right].iter_mut().enumerate() {
            *column = Some(from + (to - from) * index as f64 / (right - left) as f64);
        }
    }
    columns
}
