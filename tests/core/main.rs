//! The dispatcher, layouts, plans and scopes, against plain tch.

mod families;
mod faults;
mod inference;
mod layouts;
mod numerics;
mod plans;
mod programs;
mod repeats;
mod scopes;
mod semantics;
mod support;
mod training;
