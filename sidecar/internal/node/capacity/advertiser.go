package capacity

import (
	"context"
	"errors"

	"k8s.io/klog/v2"
)

// An Advertiser is all that a node tells the scheduler about its capacity.
type Advertiser struct {
	*Poller
	// Publisher is nil unless capacity objects are published, and Label unless the Node is labelled.
	Publisher *Publisher
	Label     func(context.Context) error
}

// Refused lowers what a class advertises to below size, which the driver has just had no capacity
// for, and announces that before it returns. A claim that is refused again shows that the scheduler
// does not go by capacity, so then the class label goes too.
func (a *Advertiser) Refused(ctx context.Context, class string, size int64, again bool) {
	next := a.measure(ctx, class, refusal{size, again})
	a.classes.AddAfter(class, next)
	a.Changed()
	a.announce(ctx, class)
}

// Withdraw brings every class up to date before it returns.
func (a *Advertiser) Withdraw(ctx context.Context) {
	for _, class := range a.Local.OwnClasses() {
		next := a.measure(ctx, class.Name, refusal{})
		a.classes.AddAfter(class.Name, next)
		a.announce(ctx, class.Name)
	}
}

// announce only logs a failure: the loops will try again, and a claim is
// better off rescheduled than held for that.
func (a *Advertiser) announce(ctx context.Context, class string) {
	var err error
	if a.Publisher != nil {
		_, err = a.Publisher.sync(ctx, class)
	}
	if a.Label != nil {
		err = errors.Join(err, a.Label(ctx))
	}
	if err != nil {
		klog.FromContext(ctx).Error(err, "Cannot announce the node's capacity, will retry", "class", class)
	}
}
