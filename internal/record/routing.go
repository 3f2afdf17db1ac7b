package record

// Routing is what must be remembered of an attachment's routes. It is stored as it is.
type Routing struct{}
