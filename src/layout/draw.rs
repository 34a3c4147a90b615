//! A picture of which ranks hold which block.

use std::collections::BTreeMap;

use super::ranges::Ranges;
use super::tensor_layout::Layout;

/// The most runs of indices that a label spells out.
const RUNS_SHOWN: usize = 3;

fn label(ranges: &Ranges) -> String {
    let shown: Vec<String> = ranges.iter().take(RUNS_SHOWN).map(|run| format!("{run:?}")).collect();
    shown.join(",") + if ranges.len() > RUNS_SHOWN { ",..." } else { "" }
}

impl Layout {
    /// A table with the blocks of the first split dim as rows, those of the other split dims as columns, and ranks as
    /// cells.
    pub(crate) fn draw(&self) -> String {
        let split: Vec<usize> = (0..self.shape.len()).filter(|&dim| self.axes_cutting(dim).next().is_some()).collect();
        // A lone split dim other than the first runs across, as it does when the tensor is printed.
        let (down, across) = split.split_at(usize::from(split.len() > 1 || split == [0]));
        let (mut cells, mut empty) = (BTreeMap::<_, Vec<String>>::new(), vec![]);
        for (rank, coords) in self.all_coords().iter().enumerate() {
            let header = |dims: &[usize]| {
                let owned = || dims.iter().map(|&dim| (dim, self.owned(dim, coords)));
                let text: Vec<String> = owned().map(|(dim, ranges)| format!("dim {dim}: {}", label(&ranges))).collect();
                Some((
                    owned().map(|(_, ranges)| ranges.first().map(|run| run.start)).collect::<Option<Vec<_>>>()?,
                    text.join("; "),
                ))
            };
            match header(down).zip(header(across)).filter(|_| !self.is_absent(coords)) {
                Some(block) => cells.entry(block).or_default().push(rank.to_string()),
                None => empty.push(rank.to_string()),
            }
        }
        let ranks = |ranks: &[String]| format!("rank{} {}", if ranks.len() == 1 { "" } else { "s" }, ranks.join(","));
        let rows: std::collections::BTreeSet<_> = cells.keys().map(|(row, _)| row.clone()).collect();
        let columns: std::collections::BTreeSet<_> = cells.keys().map(|(_, column)| column.clone()).collect();
        let mut table =
            vec![[String::new()].into_iter().chain(columns.iter().map(|column| column.1.clone())).collect::<Vec<_>>()];
        for row in rows {
            let cell = |column: &(Vec<i64>, String)| {
                cells.get(&(row.clone(), column.clone())).map_or_else(String::new, |held| ranks(held))
            };
            table.push([row.1.clone()].into_iter().chain(columns.iter().map(cell)).collect());
        }
        let width = |column: usize| table.iter().map(|line| line[column].len()).max().unwrap_or(0);
        let line = |line: &Vec<String>| {
            let cells = line.iter().enumerate().filter(|(column, _)| width(*column) > 0);
            cells.map(|(column, cell)| format!("| {cell:0$} ", width(column))).collect::<String>() + "|"
        };
        let mut lines: Vec<String> =
            table.iter().filter(|line| line.iter().any(|cell| !cell.is_empty())).map(line).collect();
        if !empty.is_empty() {
            lines.push(format!("nothing on {}", ranks(&empty)));
        }
        lines.join("\n")
    }
}
