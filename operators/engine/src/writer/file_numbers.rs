//! Short numbers for the files that a writer's index points into.

use std::collections::HashMap;

use crate::message::FileId;
use crate::row_index::RowLocation;

#[derive(Clone, Copy)]
struct Numbered {
    file: FileId,
    /// Where in the file its positions count from. Zero, unless it was a piece.
    first: u32,
    /// How many places use the number.
    uses: u64,
}

/// A number is reused once nothing points to it.
#[derive(Default)]
pub struct FileNumbers {
    numbered: Vec<Numbered>,
    numbers: HashMap<FileId, u32>,
    free: Vec<u32>,
    /// The last number given out, since rows of one file come together.
    last: u32,
}

impl FileNumbers {
    pub fn place(&mut self, file: FileId, position: u32) -> RowLocation {
        if !self.numbered.get(self.last as usize).is_some_and(|last| last.file == file && last.uses > 0) {
            self.last = *self.numbers.entry(file).or_insert_with(|| {
                let number = self.free.pop().unwrap_or(self.numbered.len() as u32);
                let numbered = Numbered { file, first: 0, uses: 0 };
                self.numbered.resize(self.numbered.len().max(number as usize + 1), numbered);
                self.numbered[number as usize] = numbered;
                number
            });
        }
        self.numbered[self.last as usize].uses += 1;
        RowLocation { file: self.last, position }
    }

    pub fn locate(&self, place: RowLocation) -> (FileId, u32) {
        let Numbered { file, first, .. } = self.numbered[place.file as usize];
        (file, first + place.position)
    }

    pub fn release(&mut self, place: RowLocation) -> (FileId, u32) {
        let numbered = &mut self.numbered[place.file as usize];
        numbered.uses -= 1;
        if numbered.uses == 0 {
            self.numbers.remove(&numbered.file);
            self.free.push(place.file);
        }
        self.locate(place)
    }

    /// Points `place` at another row.
    pub fn repoint(&mut self, place: &mut RowLocation, (file, position): (FileId, u32)) {
        self.release(*place);
        *place = self.place(file, position);
    }

    /// Points every place in `piece` into `file`, where its rows begin at `first`.
    pub fn coalesced(&mut self, piece: FileId, (file, first): (FileId, u32)) {
        if let Some(numbered) = self.numbers.remove(&piece).map(|number| &mut self.numbered[number as usize]) {
            (numbered.file, numbered.first) = (file, first);
        }
    }

    /// For each number, the file that it stands for, if it is in use.
    pub fn files(&self) -> impl Iterator<Item = Option<FileId>> {
        self.numbered.iter().map(|numbered| (numbered.uses > 0).then_some(numbered.file))
    }
}
