//! The dispatcher, layouts, plans and scopes, against plain tch.

mod training;
