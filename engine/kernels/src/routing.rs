//! Which inputs meet which matrix, and where their results go.

use std::ops::Range;

#[derive(Clone, Copy, Default)]
pub(crate) struct Route {
    pub input: usize,
    pub output: usize,
}

/// The routes that share one matrix.
struct Group {
    matrix: usize,
    routes: Range<usize>,
}

/// Kept between products, so that routing allocates only while it grows.
#[derive(Default)]
pub struct Routing {
    routes: Vec<Route>,
    groups: Vec<Group>,
    next_place: Vec<usize>,
}

impl Routing {
    /// Output `n` is input `input_of(n)` times matrix `matrix_of(n)`. Sorts the outputs by matrix.
    pub fn set(
        &mut self,
        outputs: usize,
        matrices: usize,
        matrix_of: impl Fn(usize) -> usize,
        input_of: impl Fn(usize) -> usize,
    ) {
        self.next_place.clear();
        self.next_place.resize(matrices, 0);
        (0..outputs).for_each(|output| self.next_place[matrix_of(output)] += 1);

        self.groups.clear();
        let mut start = 0;
        for (matrix, place) in self.next_place.iter_mut().enumerate() {
            let count = std::mem::replace(place, start);
            if count > 0 {
                self.groups.push(Group { matrix, routes: start..start + count });
            }
            start += count;
        }

        self.routes.resize(outputs, Route::default());
        for output in 0..outputs {
            let place = &mut self.next_place[matrix_of(output)];
            self.routes[*place] = Route { input: input_of(output), output };
            *place += 1;
        }
    }

    pub(crate) fn matrices_in_use(&self) -> usize {
        self.groups.len()
    }

    /// Cuts a run of tiles, counted through the matrices in use, into each one's index, own tiles and routes.
    pub(crate) fn matrices(
        &self,
        tiles_each: usize,
        tiles: Range<usize>,
    ) -> impl Iterator<Item = (usize, Range<usize>, &[Route])> {
        crate::runs_within(tiles, tiles_each).map(|(index, own)| {
            let group = &self.groups[index];
            (group.matrix, own, &self.routes[group.routes.clone()])
        })
    }
}
