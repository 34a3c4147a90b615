//! Tensors that are only a recipe until something needs their values.
//!
//! A recipe is a factory and then ops that work element by element, so it can be followed on a shard alone. Any other
//! op makes the tensor real first.

use std::any::Any;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use tch::{Device, Kind, Tensor};

use super::record::{Callee, RecordedCall};
use super::sharded::Sharded;
use crate::context::{self, Mode};
use crate::ffi::{self, Geometry, Op, Placeholder, Storage, Type, Value, Values, View};
use crate::fingerprint::{Fingerprint, hash};
use crate::layout::{Axes, Layout};
use crate::mesh::Stream;
use crate::trace::{Label, Name};
use crate::{Mesh, Result, World};

struct Deferring;

impl Mode for Deferring {}

/// Runs `f` with this thread's factories deferred.
pub(crate) fn scope<T>(f: impl FnOnce() -> T) -> T {
    let _mode = context::enter(Deferring);
    ffi::intercept_all(f)
}

pub(crate) fn is_active() -> bool {
    context::current::<Deferring>().is_some()
}

/// The in-place op, with its numbers, that gives an empty tensor the values of a factory.
#[derive(Clone, Copy)]
pub(crate) struct Filler(pub &'static str, pub &'static [f64]);

/// One op of a recipe.
struct Instruction {
    /// Its one input is the tensor so far.
    call: RecordedCall<()>,
    /// Set for a random op. It is used if the op runs on a plain tensor.
    seed: Option<u64>,
    /// Whether the seed has been used, so that all tensors which share the instruction must use it.
    seeded: AtomicBool,
    /// Where in the world's stream a random op draws for a placed tensor. It is set at the call, or outside a job by the plan.
    position: OnceLock<Stream>,
}

#[derive(Clone)]
struct Recipe {
    /// An empty tensor with the factory's dtype and device.
    start: Value,
    instructions: Vec<Arc<Instruction>>,
    place: Option<Place>,
    result: Option<Value>,
}

/// Where a plan has put a deferred variable.
#[derive(Clone)]
pub(crate) struct Place {
    pub mesh: Mesh,
    pub layout: Layout,
    pub fsdp_axes: Axes,
    variable: String,
}

/// The payload of a deferred tensor.
struct Deferred {
    /// An empty tensor with this one's dtype and device.
    like: Value,
    storage: Storage,
    recipe: Mutex<Recipe>,
}

impl Placeholder for Deferred {
    fn stand_ins(&self) -> (&Value, &Storage) {
        (&self.like, &self.storage)
    }

    /// A DTensor if it has been placed, else a plain tensor. It never communicates.
    fn real(&self, shape: &[i64]) -> Result<Value> {
        self.made_by(|recipe| recipe.run(shape))
    }
}

impl Deferred {
    fn of(tensor: &Tensor) -> Option<Arc<Self>> {
        (ffi::placeholder(tensor)? as Arc<dyn Any + Send + Sync>).downcast().ok()
    }

    /// The real tensor, which `make` makes unless there already is one.
    fn made_by(&self, make: impl FnOnce(&Recipe) -> Result<Value>) -> Result<Value> {
        let mut recipe = self.recipe.lock();
        if let Some(result) = &recipe.result {
            return Ok(result.clone());
        }
        let result = ffi::eagerly(|| make(&recipe))?;
        if let Some(place) = &recipe.place
            && let Some(made) = result.tensor().and_then(|it| Sharded::from_info(&it.info()))
        {
            made.assign_to(&place.variable);
        }
        Ok(recipe.result.insert(result).clone())
    }
}

fn wrap(like: Value, shape: &[i64], recipe: Recipe) -> Values {
    let why = c"this tensor was built in deferred() and has no values yet; apply a Plan, or call full_tensor() on it";
    let deferred = Deferred { storage: Storage::forbidden(&like, 0, why), like, recipe: Mutex::new(recipe) };
    ffi::values([ffi::wrap_placeholder(deferred, &(&Geometry::contiguous(shape)).into())])
}

fn instruction(op: &'static Op, arguments: &[Value]) -> Result<Arc<Instruction>> {
    let draw = || Tensor::f_randint(i64::MAX, [1], (Kind::Int64, Device::Cpu))?.f_int64_value(&[0]);
    let seed = if op.random { Some(draw()? as u64) } else { None };
    let call = RecordedCall::new(Callee::Op(op), arguments, |_, _| Ok(()))?;
    let instruction = Instruction { call, seed, seeded: false.into(), position: OnceLock::new() };
    if let Some(world) = World::of_this_thread() {
        instruction.reserve_draw(&world);
    }
    Ok(Arc::new(instruction))
}

impl Instruction {
    fn reserve_draw(&self, world: &World) {
        if self.seed.is_some() {
            self.position.get_or_init(|| world.stream().lock().reserve());
        }
    }
}

/// The deferred result of a factory's call, if it can wait.
pub(crate) fn start(op: &'static Op, arguments: &[Value], Filler(fill, numbers): Filler) -> Result<Option<Values>> {
    let is_given = |name| op.argument(arguments, name).is_some_and(|value| !matches!(value.view(), View::None));
    let shape: Vec<i64> = arguments[0].items().iter().filter_map(Value::int).collect();
    let valid = shape.iter().try_fold(1i64, |count, &size| count.checked_mul(size).filter(|_| size > 0)).is_some();
    // tch names a device for every tensor but those that it fills through the data pointer, as in `from_slice`.
    let valid = valid && is_given("device");
    let Some(fill) =
        Op::find(fill).filter(|_| valid && !["memory_format", "generator", "out"].into_iter().any(is_given))
    else {
        return Ok(None);
    };
    let mut empty: Values = arguments.iter().cloned().collect();
    empty[0] = Value::from(&[0i64][..]);
    let like = op.call(empty)?.remove(0);
    let mut of_fill: Values = std::iter::once(like.clone()).chain(numbers.iter().map(|&it| it.into())).collect();
    of_fill.resize(fill.arguments.len(), Value::none());
    let recipe =
        Recipe { start: like.clone(), instructions: vec![instruction(fill, &of_fill)?], place: None, result: None };
    Ok(Some(wrap(like, &shape, recipe)))
}

/// Adds the call of an op that works element by element to the recipe of its first argument, if it can wait.
/// Only a `cast` can follow a plan.
pub(crate) fn extend(op: &'static Op, arguments: &[Value], cast: bool) -> Result<Option<Values>> {
    let Some((first, rest)) = arguments.split_first() else { return Ok(None) };
    let Some((tensor, deferred)) =
        first.tensor().and_then(|tensor| Deferred::of(&tensor).map(|deferred| (tensor, deferred)))
    else {
        return Ok(None);
    };
    let constant = |(value, parameter): (&Value, &ffi::Parameter)| match value.tensor() {
        Some(tensor) => tensor.info().is_number(),
        None => parameter.ty != Type::Generator || matches!(value.view(), View::None),
    };
    let mut recipe = deferred.recipe.lock();
    let one_result = op.returns.len() == 1 && op.returns[0].ty == Type::Tensor;
    let open = recipe.result.is_none() && (recipe.place.is_none() || cast);
    if !(one_result && open && rest.iter().zip(&op.arguments[1..]).all(constant)) {
        return Ok(None);
    }
    // On an empty tensor the op checks its arguments and gives the dtype.
    let like = op.call(std::iter::once(deferred.like.clone()).chain(rest.iter().cloned()).collect())?.remove(0);
    let instruction = instruction(op, arguments)?;
    if op.arguments[0].written {
        recipe.instructions.push(instruction);
        return Ok(Some(ffi::values([first.clone()])));
    }
    let mut longer = recipe.clone();
    longer.instructions.push(instruction);
    Ok(Some(wrap(like, tensor.info().shape(), longer)))
}

/// Where a deferred tensor is to be placed, if a plan has said.
pub(crate) fn place_of(tensor: &Tensor) -> Option<Place> {
    Deferred::of(tensor).and_then(|deferred| deferred.recipe.lock().place.clone())
}

/// Says where a deferred tensor is to be placed. False if it is not deferred, or shares its random values with another.
pub(crate) fn place(tensor: &Tensor, variable: &str, mesh: &Mesh, layout: &Layout, fsdp_axes: Axes) -> bool {
    let Some(deferred) = Deferred::of(tensor) else { return false };
    let mut recipe = deferred.recipe.lock();
    let shared = recipe.instructions.iter().any(|instruction| {
        instruction.seed.is_some() && (Arc::strong_count(instruction) > 1 || instruction.seeded.load(Relaxed))
    });
    if recipe.result.is_some() || shared && recipe.place.is_none() {
        return false;
    }
    for instruction in &recipe.instructions {
        instruction.reserve_draw(mesh.world());
    }
    recipe.place = Some(Place { mesh: mesh.clone(), layout: layout.clone(), fsdp_axes, variable: variable.into() });
    true
}

/// Makes a deferred tensor real with its values left unset, for a caller that writes all of them.
pub(crate) fn realize_empty(tensor: &Tensor) -> Result<()> {
    if let Some(deferred) = Deferred::of(tensor) {
        deferred.made_by(|recipe| recipe.empty(&deferred.like, &tensor.size()))?;
    }
    ffi::realize(tensor)
}

impl Recipe {
    fn empty(&self, like: &Value, shape: &[i64]) -> Result<Value> {
        let like = like.to_tensor().unwrap_or_default();
        let empty = |shape: &[i64]| Tensor::f_empty(shape, (like.f_kind()?, like.device()));
        let Some(Place { mesh, layout, fsdp_axes, variable, .. }) = &self.place else {
            return Ok(empty(shape)?.into());
        };
        let (local, order) = (empty(&layout.local_shape(mesh.coords()))?, Geometry::contiguous(shape).order());
        let label = Label::new("deferred", Name::NONE, Fingerprint::of(hash(variable)));
        Ok(Sharded::new(&local, mesh, layout, &order, *fsdp_axes, &label)?.into_tensor().into())
    }

    fn run(&self, shape: &[i64]) -> Result<Value> {
        let mut tensor = self.empty(&self.start, shape)?;
        for Instruction { call, seed, seeded, position } in self.instructions.iter().map(|it| &**it) {
            let mut arguments = call.arguments(|()| Ok(tensor.clone()))?;
            let generator = call.callee.op().and_then(|op| op.arguments.iter().position(|it| it.ty == Type::Generator));
            if let (Some(index), Some(seed), None) = (generator, seed, &self.place) {
                seeded.store(true, Relaxed);
                arguments[index] = Value::generator(&tensor.to_tensor().unwrap_or_default(), *seed)?;
            }
            let results = match (&self.place, position.get()) {
                (Some(place), Some(&at)) => place.mesh.world().with_stream(at, || call.callee.call(arguments)),
                _ => call.callee.call(arguments),
            };
            tensor = results?.remove(0);
        }
        Ok(tensor)
    }
}
