//! How a program may end.

#[derive(Clone, Copy, Debug)]
pub enum Outcome {
    /// One device's numbers.
    Numbers,
    /// Those, or an error with one of these words.
    NumbersOrError(&'static [&'static str]),
    /// An error with one of these words.
    Error(&'static [&'static str]),
}

/// The one list of the habits that may, or must, end in an error.
pub fn of(habit: &str) -> Outcome {
    use Outcome::*;
    match habit.trim_end_matches("_in_pipeline") {
        "old_alias" => NumbersOrError(&["Plan::apply"]),
        "number_kept_under_auto" => NumbersOrError(&["Plan::auto"]),
        "expert_captures_a_tensor" => NumbersOrError(&["mixture_of_experts"]),
        "write_to_a_recomputed_input" => NumbersOrError(&["recompute", "recomputation"]),
        "counts_in_any_order" | "penalty_in_any_order_under_fsdp" | "total_in_any_order_across_groups" => {
            NumbersOrError(&["HashMap"])
        }
        "data_sets_in_any_order" => NumbersOrError(&["HashMap", "plain tensor"]),

        "own_padding" | "own_bias_under_a_mask" | "own_element_after_rounding" => Error(&["plain tensor"]),
        "own_number" => Error(&["number"]),
        "own_weights_file" => Error(&["file", "plain tensor"]),
        "wrong_shape" => Error(&["shapes cannot be multiplied", "same reduction dim"]),
        _ => Numbers,
    }
}

impl Outcome {
    /// An error must name the cause. It may not bury that under C++ frames, nor blame an order that is not at fault.
    pub fn accepts(self, error: &str) -> bool {
        let (Self::NumbersOrError(words) | Self::Error(words)) = self else {
            return false;
        };
        let blames_order = error.contains("HashMap") && !words.contains(&"HashMap");
        words.iter().any(|word| error.contains(word)) && !blames_order && !error.contains("frame #")
    }
}
