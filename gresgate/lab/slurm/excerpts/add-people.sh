sacctmgr -i add qos "$qos" MaxTRESPerJob="gres/mig=$slices"
sacctmgr -i modify user "$users" set QOS+="$qos"
