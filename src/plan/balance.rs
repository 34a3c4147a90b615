//! Splits a model's layers among stages that take about the same time.

/// The lengths of `runs` consecutive runs of `costs`, none empty, whose greatest sum is the least possible; and that sum. `None` if
/// there are more runs than costs.
///
/// Three runs of `[1, 1, 1, 1, 3]` have the lengths `[2, 2, 1]`, and the greatest sum 3.
pub(super) fn balanced_runs(costs: &[f64], runs: usize) -> Option<(Vec<usize>, f64)> {
    if runs > costs.len() {
        return None;
    }
    // For each end, the best way to split the costs before it into the runs so far.
    let mut best: Vec<Option<(Vec<usize>, f64)>> = vec![None; costs.len() + 1];
    best[0] = Some((Vec::new(), 0.0));
    for _ in 0..runs {
        best = (0..=costs.len()).map(|end| with_one_more_run(&best, &costs[..end])).collect();
    }
    best.pop()?
}

/// The best split of `costs` that is one of the `earlier` splits and one more run.
fn with_one_more_run(earlier: &[Option<(Vec<usize>, f64)>], costs: &[f64]) -> Option<(Vec<usize>, f64)> {
    let (mut best, mut last_run) = (None::<(&Vec<usize>, f64, usize)>, 0.0);
    for start in (0..costs.len()).rev() {
        last_run += costs[start];
        let Some((lengths, greatest)) = &earlier[start] else { continue };
        let greatest = greatest.max(last_run);
        if best.is_none_or(|(other, its_greatest, _)| (greatest, lengths) < (its_greatest, other)) {
            best = Some((lengths, greatest, costs.len() - start));
        }
    }
    best.map(|(lengths, greatest, last)| ([&lengths[..], &[last]].concat(), greatest))
}

#[cfg(test)]
mod tests {
    use super::balanced_runs;

    fn by_trying_all(costs: &[f64], runs: usize) -> f64 {
        if runs == 1 {
            return costs.iter().sum();
        }
        let split = |first: usize| costs[..first].iter().sum::<f64>().max(by_trying_all(&costs[first..], runs - 1));
        (1..=costs.len() + 1 - runs).map(split).fold(f64::INFINITY, f64::min)
    }

    #[test]
    fn stages_are_balanced_by_their_cost() {
        let lengths =
            |costs: &[u8], runs| balanced_runs(&Vec::from_iter(costs.iter().map(|&it| it.into())), runs).unwrap().0;
        assert_eq!(lengths(&[1, 1, 1, 1, 1, 1, 4], 2), [5, 2]);
        assert_eq!(lengths(&[3, 1, 1, 1, 9], 3), [1, 3, 1]);
        assert_eq!(lengths(&[1, 1, 9], 3), [1, 1, 1]);
    }

    #[test]
    fn no_split_has_a_cheaper_costliest_run() {
        let mut rng = fastrand::Rng::with_seed(0);
        for _ in 0..300 {
            let costs = Vec::from_iter((0..rng.usize(1..10)).map(|_| f64::from(rng.u8(..20))));
            let runs = rng.usize(1..=costs.len());
            let (lengths, greatest) = balanced_runs(&costs, runs).unwrap();
            let mut rest = &costs[..];
            let sums = Vec::from_iter(lengths.iter().map(|&it| rest.split_off(..it).unwrap().iter().sum::<f64>()));
            assert!(rest.is_empty() && lengths.len() == runs && !lengths.contains(&0), "{costs:?}: {lengths:?}");
            assert_eq!([greatest, sums.into_iter().fold(0.0, f64::max)], [by_trying_all(&costs, runs); 2], "{costs:?}");
        }
        assert_eq!([balanced_runs(&[1.0], 2), balanced_runs(&[1.0], 0)], [None, None]);
    }
}
