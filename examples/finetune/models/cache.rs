//! The key/value cache, with which each new token is computed without the earlier ones.

use tch::Tensor;

/// A cache has room for at least this many tokens, and doubles when it is full.
const LEAST_CAPACITY: i64 = 256;

#[derive(Default)]
pub struct Cache {
    /// Each layer's keys and values, `[batch, heads, capacity, head_width]`.
    layers: Vec<[Tensor; 2]>,
    /// How many tokens all layers hold.
    pub length: i64,
}

impl Cache {
    /// Writes a layer's keys and values after the first `length`, and returns those of the last `visible` tokens.
    pub fn append(&mut self, layer: usize, [k, v]: [&Tensor; 2], visible: Option<i64>) -> [Tensor; 2] {
        let (batch, heads, count, width) = k.size4().expect("keys have four dims");
        let end = self.length + count;
        // Normed keys are f32 under autocast. Attention would cast all of them for each token.
        let with_room = |like: &Tensor| {
            let capacity = LEAST_CAPACITY.max((end as u64).next_power_of_two() as i64);
            like.new_zeros([batch, heads, capacity, width], (v.kind(), v.device()))
        };
        if layer == self.layers.len() {
            self.layers.push([k, v].map(with_room));
        } else if end > self.layers[layer][0].size()[2] {
            for held in &mut self.layers[layer] {
                let larger = with_room(held);
                larger.narrow(2, 0, self.length).copy_(&held.narrow(2, 0, self.length));
                *held = larger;
            }
        }
        let [keys, values] = &self.layers[layer];
        let visible = visible.unwrap_or(end).min(end);
        [(keys, k), (values, v)].map(|(held, new)| {
            held.narrow(2, self.length, count).copy_(new);
            held.narrow(2, end - visible, visible)
        })
    }
}
