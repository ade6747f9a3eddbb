package main

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"k8s.io/apimachinery/pkg/util/validation"
)

// checkDetachedValues catches "--flag false", which the parser reads as --flag=true and an argument.
func checkDetachedValues(cmd *cobra.Command, args []string) error {
	for i := 1; i < len(args); i++ {
		flag := lookupFlag(cmd.Flags(), args[i-1])
		value := normalize(args[i])
		standsAlone := flag != nil && flag.NoOptDefVal != ""
		if standsAlone && slices.Contains([]string{"true", "false"}, value) {
			return fmt.Errorf("%s takes its value only after an equals sign; write --%s=%s", args[i-1], flag.Name, value)
		}
	}
	return nil
}

func lookupFlag(flags *pflag.FlagSet, arg string) *pflag.Flag {
	if name, long := strings.CutPrefix(arg, "--"); long {
		return flags.Lookup(name)
	}
	if len(arg) == 2 && arg[0] == '-' {
		return flags.ShorthandLookup(arg[1:])
	}
	return nil
}

// onlyFlags is the Args of a command that takes none, and is told its subject by --driver.
func onlyFlags(cmd *cobra.Command, args []string) error {
	if len(args) == 0 {
		return nil
	}
	if _, err := parseTarget(splitTargets(args)[0]); err == nil {
		return fmt.Errorf("%s takes no object; to look into one, run: explain %s", cmd.Name(), strings.Join(args, " "))
	}
	return fmt.Errorf("%s takes no argument; if %q is a driver, give it with --driver", cmd.Name(), args[0])
}

// narrowing are the flags without which a command does more. One that is blank,
// as from a variable that is not set, must not pass for one that was left out.
var narrowing = []string{"namespace", "driver", "to"}

// takesNamespace marks, in its annotations, a command that heeds --namespace.
const takesNamespace = "namespaced"

// checkFlags runs before each command that has kubectl's flags.
func checkFlags(cmd *cobra.Command, _ []string) error {
	for _, name := range narrowing {
		if flag := cmd.Flag(name); flag != nil && flag.Changed && isBlank(flag.Value) {
			return fmt.Errorf("--%s is empty; give it a value, or leave it out", name)
		}
	}
	flag := cmd.Flag("namespace")
	if !flag.Changed {
		return nil
	}
	namespace := normalize(flag.Value.String())
	if len(validation.IsDNS1123Label(namespace)) > 0 {
		return fmt.Errorf("--namespace is %q, but must be the name of one namespace", flag.Value)
	}
	// JSON is for programs, which may read both streams as one.
	format := cmd.Flag("output")
	forPeople := format == nil || format.Value.String() == "text"
	if forPeople && cmd.Annotations[takesNamespace] == "" {
		cmd.PrintErrf("Warning: --namespace has no effect, as %s covers all namespaces.\n", cmd.Name())
	}
	return flag.Value.Set(namespace)
}

func isBlank(value pflag.Value) bool {
	if list, isList := value.(pflag.SliceValue); isList {
		return normalize(strings.Join(list.GetSlice(), "")) == ""
	}
	return normalize(value.String()) == ""
}

// A dryRun is a boolean flag that also takes kubectl's values.
type dryRun bool

func addDryRunFlag(cmd *cobra.Command, on *bool, usage string) {
	cmd.Flags().VarPF((*dryRun)(on), "dry-run", "", usage).NoOptDefVal = "true"
}

func (d *dryRun) String() string { return strconv.FormatBool(bool(*d)) }
func (*dryRun) Type() string     { return "bool" }
func (*dryRun) IsBoolFlag() bool { return true }

func (d *dryRun) Set(typed string) error {
	value := normalize(typed)
	on, err := strconv.ParseBool(value)
	switch {
	case value == "client", value == "server":
		on = true
	case value != "none" && err != nil:
		return errors.New("it must be true or false, or as for kubectl client, server or none")
	}
	*d = dryRun(on)
	return nil
}
