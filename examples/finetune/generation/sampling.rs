//! Chooses the next token, in transformers' order: the repetition penalty, the temperature, top-k, top-p and min-p.

use anyhow::{Context, Result, ensure};
use tch::{Kind, Tensor};

const NOT_FINITE: &str = "the model's logits are not finite; if it was trained, lower --lr";

#[derive(Clone, Copy)]
pub struct Sampling {
    /// 0 takes the likeliest token.
    pub temperature: f64,
    /// Draws from this many likeliest tokens, if not from all.
    pub top_k: Option<i64>,
    /// Draws from the fewest likeliest tokens whose probabilities add up to this.
    pub top_p: f64,
    /// Draws no token whose probability is below this share of the likeliest's.
    pub min_p: f64,
    /// Moves the logits of the tokens that have occurred down by this factor.
    pub repetition_penalty: f64,
}

impl Sampling {
    pub fn is_greedy(&self) -> bool {
        self.temperature == 0.0
    }

    /// The token, `[1, 1]`, that follows the `earlier` ones. `logits` is `[1, vocabulary]`.
    pub fn choose(&self, logits: &Tensor, earlier: &[i64]) -> Result<Tensor> {
        let logits = self.penalized(logits.f_to_kind(Kind::Float)?, earlier)?;
        let (greatest, likeliest) = logits.f_max_dim(-1, true)?;
        ensure!(f64::try_from(&greatest)?.is_finite(), NOT_FINITE);
        if self.is_greedy() {
            return Ok(likeliest);
        }
        // With the greatest at 0, no temperature is so low that the logits overflow.
        let logits = (logits - greatest) / self.temperature.max(f32::MIN_POSITIVE.into());
        let (sorted, tokens) = match self.top_k {
            Some(count) => logits.f_topk(count.min(logits.size2()?.1), -1, true, true)?,
            None if self.top_p < 1.0 || self.min_p > 0.0 => logits.f_sort(-1, true)?,
            None => return logits.f_softmax(-1, Kind::Float)?.f_multinomial(1, false).context(NOT_FINITE),
        };
        let mut probabilities = sorted.f_softmax(-1, Kind::Float)?;
        if self.top_p < 1.0 {
            let of_likelier = probabilities.f_cumsum(-1, Kind::Float)? - &probabilities;
            probabilities = probabilities.f_masked_fill(&of_likelier.f_gt(self.top_p)?, 0.0)?;
        }
        if self.min_p > 0.0 {
            // The likeliest token's logit is 0, so each logit is the logarithm of that share.
            probabilities = probabilities.f_masked_fill(&sorted.f_lt(self.min_p.ln())?, 0.0)?;
        }
        Ok(tokens.f_gather(-1, &probabilities.f_multinomial(1, false).context(NOT_FINITE)?, false)?)
    }

    fn penalized(&self, logits: Tensor, earlier: &[i64]) -> Result<Tensor> {
        if self.repetition_penalty == 1.0 {
            return Ok(logits);
        }
        let mut has_occurred = vec![false; logits.size2()?.1 as usize];
        for &token in earlier {
            has_occurred[token as usize] = true;
        }
        let has_occurred = Tensor::from_slice(&has_occurred).f_to_device(logits.device())?;
        let (times, over) = (&logits * self.repetition_penalty, &logits / self.repetition_penalty);
        Ok(times.f_where_self(&logits.f_lt(0.0)?, &over)?.f_where_self(&has_occurred, &logits)?)
    }
}
