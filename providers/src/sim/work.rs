//! Unfinished kernels, and the order that streams and events put them in.

use std::collections::BTreeMap;

use super::Span;

/// A set of kernels, as the number of the last from each stream. Numbers rise across all streams.
pub(super) type Point = BTreeMap<u64, u64>;

struct Kernel {
    stream: u64,
    prompt: bool,
    writes: Vec<Span>,
    /// What finishes before it starts.
    after: Point,
}

impl Kernel {
    fn uses(&self, span: &Span) -> bool {
        let overlaps = |own: &Span| own.start < span.end && span.start < own.end;
        self.writes.iter().any(overlaps)
    }

    fn is_in(&self, number: u64, point: &Point) -> bool {
        point.get(&self.stream).is_some_and(|&last| number <= last)
    }
}

#[derive(Default)]
pub(super) struct Work {
    unfinished: BTreeMap<u64, Kernel>,
    numbers: u64,
}

/// Adds the kernels of `more` to `point`.
pub(super) fn join(point: &mut Point, more: &Point) {
    for (&stream, &number) in more {
        let last = point.entry(stream).or_default();
        *last = number.max(*last);
    }
}

impl Work {
    /// A new number, for a stream or a kernel.
    pub fn number(&mut self) -> u64 {
        self.numbers += 1;
        self.numbers
    }

    /// The first of `writes` that a kernel which starts after `after` would race for.
    pub fn race<'a>(&self, writes: &'a [Span], after: &Point) -> Option<&'a Span> {
        let unordered = |(number, kernel): &(&u64, &Kernel)| !kernel.is_in(**number, after);
        let mut others = self.unfinished.iter().filter(unordered);
        others.find_map(|(_, kernel)| writes.iter().find(|span| kernel.uses(span)))
    }

    /// Adds a kernel, and returns its number.
    pub fn launch(&mut self, stream: u64, prompt: bool, writes: Vec<Span>, after: Point) -> u64 {
        let number = self.number();
        if !(prompt && self.is_done(&after)) {
            let kernel = Kernel {
                stream,
                prompt,
                writes,
                after,
            };
            self.unfinished.insert(number, kernel);
        }
        number
    }

    pub fn uses(&self, span: &Span) -> bool {
        self.unfinished.values().any(|kernel| kernel.uses(span))
    }

    /// The kernels that use `span`, or all, with what they wait for.
    pub fn users(&self, span: Option<&Span>) -> Point {
        let mut point = Point::new();
        for (&number, kernel) in &self.unfinished {
            if span.is_none_or(|span| kernel.uses(span)) {
                join(&mut point, &kernel.after);
                point.insert(kernel.stream, number);
            }
        }
        point
    }

    pub fn is_done(&self, point: &Point) -> bool {
        let mut kernels = self.unfinished.iter();
        !kernels.any(|(&number, kernel)| kernel.is_in(number, point))
    }

    /// Finishes the kernels of `point`, and the prompt ones that only they held up.
    pub fn finish(&mut self, point: &Point) {
        (self.unfinished).retain(|&number, kernel| !kernel.is_in(number, point));
        let prompt = self.unfinished.iter().filter(|(_, kernel)| kernel.prompt);
        for number in Vec::from_iter(prompt.map(|(&number, _)| number)) {
            if self.is_done(&self.unfinished[&number].after) {
                self.unfinished.remove(&number);
            }
        }
    }

    pub fn finish_all(&mut self) {
        self.unfinished.clear();
    }
}
