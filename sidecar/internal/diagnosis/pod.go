package diagnosis

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
)

// A PodCase is a pod with a case for each of its claims.
type PodCase struct {
	// Pod is nil for one that mounts no claim, or has ended.
	Pod    *model.Pod
	Claims []Case
	// Missing names a claim that does not exist.
	Missing  string
	Warnings Warnings
	Now      time.Time
}

// PodCaseOf returns what the view alone tells of a pod. It leaves out the claims of other drivers.
func (c *Cluster) PodCaseOf(pod *model.Pod, now time.Time) PodCase {
	p := PodCase{Pod: pod, Now: now}
	for _, claim := range c.Mounted(pod) {
		if c.DriverOf(claim) == c.Driver {
			p.Claims = append(p.Claims, c.CaseOf(claim, pod, now))
		}
	}
	return p
}

// Finding says what a pod's volumes mean for it.
func (p PodCase) Finding() Finding {
	if p.Pod == nil {
		return fineAs(NoClaims, "The pod mounts no claim, or has ended.")
	}
	if p.Missing != "" {
		return down(stuck(ClaimMissing, "Create the claim or, if a controller makes it, delete the pod.", "Claim %s does not exist.", p.Missing))
	}
	var findings []Finding
	for _, q := range p.Claims {
		findings = append(findings, q.Finding())
	}
	if f, found := p.keptDown(findings); found {
		return down(f)
	}
	if i := slices.IndexFunc(findings, Finding.Stuck); i >= 0 {
		return findings[i]
	}
	if i := slices.IndexFunc(findings, func(f Finding) bool { return f.Reason != Bound }); i >= 0 {
		return findings[i]
	}
	if p.Pod.Node != "" {
		return fineAs(Bound, "The pod is on node %s, and its claims are bound.", p.Pod.Node)
	}
	return fineAs(Bound, "The pod's claims are bound, and it waits for the scheduler.%s", schedulerSays(p.Pod))
}

func down(f Finding) Finding {
	f.Down = true
	return f
}

// keptDown finds what storage does to keep the pod from starting, the worst first.
func (p PodCase) keptDown(findings []Finding) (Finding, bool) {
	if !p.Pod.Pending || p.Pod.Gated {
		return Finding{}, false
	}
	if i := slices.IndexFunc(findings, func(f Finding) bool { return f.Reason.gravity() == blocking }); i >= 0 {
		return findings[i], true
	}
	for i, q := range p.Claims {
		if isOpen(q.Claim.Move().Status.Phase) && p.Pod.Unschedulable {
			return p.downForMove(q, findings[i]), true
		}
		if !q.Claim.Bound {
			return findings[i], true
		}
	}
	if failure := p.Warnings.last("FailedMount", "FailedMapVolume", "FailedAttachVolume"); failure != nil && p.Pod.AwaitsMounts() && p.isRecent(failure) {
		return stuck(MountFailed, "Mend what the message names, and see the driver's log on that node.",
			"Kubelet on node %s cannot give pod %s its volumes: %s", p.Pod.Node, p.Pod.Name, failure.Message), true
	}
	return p.unexplained()
}

// isRecent allows for kubelet, which repeats a failed mount every two minutes.
func (p PodCase) isRecent(w *Warning) bool { return p.Now.Sub(w.Time) < 5*time.Minute }

func (p PodCase) downForMove(q Case, f Finding) Finding {
	waited := since(p.Now, p.Pod.Created)
	f.Cause = fmt.Sprintf("Pod %s has been down for %s, until its volume has moved. %s", p.Pod.Name, waited, f.Cause)
	if !f.Stuck() && waited > q.patience(downGraces) {
		f.Reason, f.Advice = DownForMove, "Wait for the copy. To give the volume back to its node instead, run: "+cancelCommand(q.Claim)
	}
	return f
}

// unexplained is for a pod that the scheduler turns down for a rule that we have not found broken.
// Its volumes leave it one node, so it might run but for them.
func (p PodCase) unexplained() (Finding, bool) {
	if !p.Pod.Unschedulable {
		return Finding{}, false
	}
	for _, q := range p.Claims {
		pinned := q.Cluster != nil && q.PV != nil && q.PV.Affinity != "" && !q.PV.EveryNode
		blamed := strings.Contains(strings.ToLower(p.Pod.SchedulerSays), "volume")
		if !pinned && !blamed {
			continue
		}
		if since(p.Now, p.Pod.Created) <= q.patience(1) {
			return fineAs(Provisioning, "Pod %s has yet to be placed beside its volume.%s", p.Pod.Name, schedulerSays(p.Pod)), true
		}
		return stuck(Unknown, "Lift what the scheduler names, or "+q.moveAdvice(q.Claim, ""),
			"Pod %s can run only where the volume of claim %s is, and is not placed there.%s", p.Pod.Name, q.Claim.Name, schedulerSays(p.Pod)), true
	}
	return Finding{}, false
}

// schedulerSays takes a pod that may be nil.
func schedulerSays(pod *model.Pod) string {
	if pod == nil || pod.SchedulerSays == "" {
		return ""
	}
	return " The scheduler says: " + pod.SchedulerSays
}

// Workload diagnoses a StatefulSet or a Deployment by the findings of its pods.
func Workload(kind, namespace, name string, replicas int32, pods []Finding) Finding {
	if len(pods) == 0 && replicas > 0 {
		return stuck(NoPods, fmt.Sprintf("See why its controller makes none: kubectl describe %s %s -n %s", kind, name, namespace), "It has no pods.")
	}
	return Summarize(pods, "pod")
}
